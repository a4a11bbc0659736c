"""Time and memory against steps and against agents, at the usual size and at ten times that; and start-up times.

python benchmarks/scaling.py
"""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import sortinterp as si
from sortinterp.models.configs import agent_architecture


def megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(agents, steps, width):
    """In a fresh process: seconds, and peak memory after the imports, with the kernel loaded, and at the end."""
    import sortinterp.sweeps.sweep
    import sortinterp.training.ppo.kernel.engine  # noqa: F401

    imported = megabytes()
    si.evaluate(si.train_agent(agent_architecture(6, 4), 10_000))
    loaded, started = megabytes(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        si.sweep(folder, d_model=width, seed=range(agents), steps=steps, workers=1, progress=False)
    return time.perf_counter() - started, imported, loaded - imported, megabytes() - loaded


def start_up(*arguments):
    def seconds():
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - started

    return sorted(seconds() for _ in range(3))[1]


if __name__ == "__main__":
    print("| agents | steps | d_model | seconds | MB: imports | + kernel | + training |\n" + "|---" * 7 + "|")
    for case in [(1, 10**6, 32), (1, 10**7, 32), (3, 10**6, 32), (30, 10**6, 32), (1, 10**6, 128)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, *memory = pool.submit(measure, *case).result()
        print(
            "|",
            " | ".join([*(f"{each:,}" for each in case), f"{seconds:.2f}", *(f"{each:.0f}" for each in memory)]),
            "|",
        )
    print(f"import sortinterp: {start_up('-c', 'import sortinterp'):.2f} s")
    print(f"sortinterp --help: {start_up('-m', 'sortinterp.cli', '--help'):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        seconds = start_up("-m", "sortinterp.cli", "train", "--out", f"{scratch}/agent.safetensors")
    print(f"sortinterp train, 1M steps, from start to saved file: {seconds:.2f} s")
