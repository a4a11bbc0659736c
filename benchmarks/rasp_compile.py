"""Time `rasp.compile`, its check included, on one core, and test each sort on fresh inputs against `sorted`.

Run: python benchmarks/rasp_compile.py
"""

import statistics
import time

import numpy as np
from threadpoolctl import threadpool_limits

from sortinterp import rasp

CASES = [
    (rasp.sort, 10, 10),
    (rasp.sort, 32, 32),
    (rasp.sort, 10, 100),
    (rasp.sort, 64, 64),
    (rasp.sort_unique, 10, 10),
    (rasp.first_descent, 6, 6),
    (rasp.largest_descent, 6, 6),
]
REPEATS, FRESH_INPUTS = 3, 2000


def main() -> None:
    print("program          length  values  layers  heads  d_model  d_head  d_mlp  checked  seconds  wrong")
    for program, length, values in CASES:
        times = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            compiled = rasp.compile(program(), vocab=range(values), max_length=length)
            times.append(time.perf_counter() - start)
        wrong = ""
        if program is rasp.sort:
            inputs = np.random.default_rng(1).integers(values, size=(FRESH_INPUTS, length))
            wrong = f"{np.not_equal(compiled(inputs), np.sort(inputs)).any(axis=1).sum()} of {FRESH_INPUTS}"
        shape, checked = compiled.network.architecture, compiled.check.inputs if compiled.check else 0
        print(
            f"{program.__name__:<15}{length:>8}{values:>8}{shape.n_layers:>8}{shape.n_heads:>7}{shape.d_model:>9}"
            f"{shape.d_head:>8}{shape.d_mlp:>7}{checked:>9}{statistics.median(times):>9.2f}  {wrong}"
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
