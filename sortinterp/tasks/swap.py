"""The rewards of the adjacent-swap task, shared by the environment and both PPO engines."""

SORTED_REWARD = 1.0
STEP_REWARD = -0.001
MAX_EPISODE_STEPS = 1000

SHAPING = {"sparse": 0.0, "shaped": 0.1}
"""For each kind of reward, what a swap gains for removing an inversion and loses for adding one."""
