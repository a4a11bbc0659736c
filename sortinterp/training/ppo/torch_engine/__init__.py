"""The torch engine: PPO for a population of agents in one batch, on any device. Start reading at `engine.py`."""
