"""Grids of training runs: planning them, the folder that stores them, and the workers that train them."""
