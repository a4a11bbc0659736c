"""PPO's speed on one core each: the kernel, the torch engine, Stable-Baselines3 and Rejax, at the paper's settings.

    python benchmarks/training.py [--lengths 6 8 16] [--widths 4 32 128]

Each learner has its own process, on the same core. They take turns for five rounds, and the table gives medians with
the range of the ratio over the rounds. Accuracy is measured after the same number of steps for all.
"""

import argparse
import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

import sortinterp as si
from sortinterp.tasks.permutations import descents

LEARNERS = {
    "kernel": "ours:Kernel",
    "torch x64": "ours:Population",
    "SB3": "baselines3:Learner",
    "Rejax": "rejax_ppo:Learner",
}
ROUNDS = 5
state = {}


def set_up(name, length, width):
    """In a learner's process: build it and run one update. Gives the seconds that took, imports apart."""
    warnings.simplefilter("ignore")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    module, _, attribute = LEARNERS[name].partition(":")
    make = getattr(importlib.import_module(f"learners.{module}"), attribute)
    started = time.perf_counter()
    state.update(make=lambda: make(length, width, 0), length=length, learner=make(length, width, 0))
    state["learner"].train(1)
    return time.perf_counter() - started


def speed(updates):
    started = time.perf_counter()
    return state["learner"].train(updates) / (time.perf_counter() - started)


def accuracy(updates=None):
    """The learner's accuracy as it stands, or that of a fresh one after `updates`."""
    learner, tokens = state["learner"], si.permutations(state["length"], samples=5000)
    if updates:
        learner = state["make"]()
        learner.train(updates)
    return descents(tokens)[np.arange(len(tokens)), learner.act(tokens)].mean()


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def compare(length, width, updates, names):
    # The peers run the equal steps in their timed rounds. Ours are timed on runs of about a second.
    timed = {"kernel": 3000 * 32 // max(width, 32) * 6 // length, "torch x64": 4, "SB3": updates, "Rejax": updates}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        first = {name: pool.submit(set_up, name, length, width).result() for name, pool in pools.items()}
        rounds = [{name: pools[name].submit(speed, timed[name]).result() for name in names} for _ in range(ROUNDS)]
        for name, pool in pools.items():
            memory = pool.submit(peak_megabytes).result()
            fresh = 1 + ROUNDS * updates if name == "kernel" else None
            score = "" if name == "torch x64" else f"{pool.submit(accuracy, fresh).result():.3f}"
            cells = [length, width, name, f"{np.median([each[name] for each in rounds]):,.0f}"]
            cells += [spread(rounds, "kernel", name), spread(rounds, name, "SB3") if name == "torch x64" else ""]
            print("|", " | ".join(map(str, [*cells, f"{first[name]:.1f}", f"{memory:,.0f}", score])), "|", flush=True)


def spread(rounds, faster, slower):
    if faster == slower or not {faster, slower} <= rounds[0].keys():
        return ""
    ratios = [each[faster] / each[slower] for each in rounds]
    return f"{np.median(ratios):,.0f} ({min(ratios):,.0f} to {max(ratios):,.0f})"


def first_compile():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, memory = pool.submit(set_up, "kernel", 6, 32).result(), pool.submit(peak_megabytes).result()
        del os.environ["NUMBA_CACHE_DIR"]
    print(f"The kernel's one compile, for all lengths and widths: {seconds:.1f} s and {memory:,.0f} MB.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[6, 8, 16])
    parser.add_argument("--widths", type=int, nargs="+", default=[4, 32, 128])
    parser.add_argument("--updates", type=int, help="a peer's updates in each round; 12 at length 6, otherwise 3")
    parser.add_argument("--no-compile", action="store_true", help="do not time the kernel's first compile")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", JAX_PLATFORMS="cpu")
    if not arguments.no_compile:
        first_compile()
    print("| length | d_model | learner | steps/s | kernel / it | it / SB3 | start, s | peak MB | accuracy |")
    print("|---" * 9 + "|")
    for length in arguments.lengths:
        for width in arguments.widths:
            names = [name for name in LEARNERS if name != "torch x64" or (length, width) == (6, 32)]
            compare(length, width, arguments.updates or (12 if length == 6 else 3), names)
