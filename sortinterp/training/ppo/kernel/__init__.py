"""The CPU engine: whole PPO updates on folded tables, compiled by Numba. Start at `loop.py` and `memory.py`."""
