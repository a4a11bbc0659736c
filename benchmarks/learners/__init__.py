"""PPO learners with one interface: `Learner(length, width, seed)`, `.train(updates)` and `.act(tokens)`.

`train` goes on from where the last call stopped, and returns the environment steps that it took.
"""
