"""The CPU engine: a whole PPO update on folded tables, compiled by numba. `loop.py` is the place to start."""
