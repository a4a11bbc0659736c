"""Training: PPO on two engines, imitation and supervised sorters."""
