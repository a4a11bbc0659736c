"""How many cores there are to work on."""

import os


def available_cores() -> int:
    """The cores that this process may use, which under SLURM or `taskset` are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
