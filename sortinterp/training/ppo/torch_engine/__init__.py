"""The torch engine: PPO for a population of agents in one batch, on any device. `update.py` is the place to start."""
