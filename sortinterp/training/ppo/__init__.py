"""PPO: the driver, its settings and random streams, and a folder for each engine."""
