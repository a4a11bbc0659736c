"""PPO: the driver, its settings and records, and a folder for each engine."""
