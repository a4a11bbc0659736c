"""How much of a sweep is training, how it scales to two workers, and how long a finished sweep takes to resume.

Run: python benchmarks/sweep_overhead.py
"""

import tempfile
import time
from typing import Any

import sortinterp as si
from sortinterp.papers.width.design import WIDTHS
from sortinterp.sweeps.kinds import AGENTS

GRIDS = {
    "narrow and short": {"length": [6, 8], "d_model": [8, 32], "seed": range(4), "steps": 1_000_000},
    "the demo's widths": {"length": 6, "d_model": WIDTHS, "seed": range(3), "steps": 1_000_000},
}


def measure(grid: dict[str, Any]) -> None:
    train, training = AGENTS.train, []

    def timed_train(*arguments: Any) -> Any:
        started = time.perf_counter()
        models = train(*arguments)
        training.append(time.perf_counter() - started)
        return models

    def seconds(folder: str, workers: int) -> float:
        started = time.perf_counter()
        si.sweep(folder, workers=workers, progress=False, **grid)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as root:
        si.sweep(f"{root}/warm", length=3, steps=1024, progress=False)  # loads the compiled kernel
        AGENTS.train = timed_train
        for workers in (1, 2):
            training.clear()
            total = seconds(f"{root}/{workers}", workers)
            share = sum(training) / (workers * total)
            print(f"{workers} worker(s): {len(training)} agents in {total:.1f} s, {share:.0%} of it training")
        print(f"the same call again: {1000 * seconds(f'{root}/2', 2):.0f} ms")
    AGENTS.train = train


if __name__ == "__main__":
    for name, each in GRIDS.items():
        print(name)
        measure(each)
