"""Training speed against an earlier checkout, and on other tasks against the default one, as ratios within one run.

    git worktree add ../first-release 94fa96f
    python benchmarks/kernel_ratios.py ../first-release [CASE ...]

A case is LENGTHxWIDTH, or LENGTHxWIDTHxLAYERS. Each checkout has a process on the same core, and they take turns.
The table gives medians of environment steps per second of processor time, the ratio with its quartiles over the rounds,
and whether a seed gives the same weights in both, bit for bit. The time of a run of no steps is taken off each run's.
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

CASES = ["6x4", "6x32", "6x128", "8x32", "12x32", "16x32", "16x128", "32x32", "64x32", "6x32x2"]
TASKS = {
    "noise=0.1": {"noise": 0.1},
    "hidden=0.1": {"hidden": 0.1},
    'moves="any"': {"moves": "any"},
    'moves="prefix"': {"moves": "prefix"},
}


def set_up(checkout):
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(checkout))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def train(updates, length, width, layers=1, task=None):
    """In a checkout's process: the steps a second of a fresh run, without its set-up, and a hash of its weights."""
    import sortinterp as si
    from sortinterp.models.configs import agent_architecture

    on_task = {"task": si.SwapTask(length, **task)} if task else {}
    shape, reward = agent_architecture(length, width, n_layers=layers, **on_task), "sparse" if length <= 6 else "shaped"
    seconds = []
    for steps in (0, 1024 * updates):
        started = time.process_time()
        agent = si.train_agent(shape, steps, reward=reward, progress=False, **on_task)
        seconds.append(time.process_time() - started)
    speed, weights = steps / max(seconds[1] - seconds[0], seconds[1] / 10), agent.network.weights()
    return speed, hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).digest()


def compare(name, sides, rounds, seconds):
    """Print a row for two sides, each a process and the arguments of `train`."""

    def run(side, updates):
        pool, *arguments = side
        return pool.submit(train, updates, *arguments).result()

    first, second = (run(side, 2)[1] for side in sides)  # this also compiles
    counts = [2, 2]
    for _ in range(2):
        counts = [max(1, int(seconds * run(*each)[0] / 1024)) for each in zip(sides, counts, strict=True)]
    speeds = np.array([[run(*each)[0] for each in zip(sides, counts, strict=True)] for _ in range(rounds)])
    low, ratio, high = np.quantile(speeds[:, 1] / speeds[:, 0], [0.25, 0.5, 0.75])
    cells = [name, *(f"{speed:,.0f}" for speed in np.median(speeds, axis=0)), f"{ratio:.2f} ({low:.2f} to {high:.2f})"]
    print("|", " | ".join([*cells, "yes" if first == second else "no"]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path, help="the root of the checkout to compare with")
    parser.add_argument("cases", nargs="*", default=[*CASES, "tasks"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.25, help="of each side in each round")
    arguments = parser.parse_args()
    if not (arguments.earlier / "sortinterp").is_dir():
        parser.error(f"{arguments.earlier} holds no folder named sortinterp")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    context, timing = multiprocessing.get_context("spawn"), (arguments.rounds, arguments.seconds)
    earlier, this = (
        ProcessPoolExecutor(1, context, set_up, [root.resolve()])
        for root in (arguments.earlier, Path(__file__).parent / "..")
    )
    with earlier, this:
        print("| case | earlier, or default task | now | ratio | same weights |\n" + "|---" * 5 + "|")
        for case in arguments.cases:
            if case == "tasks":
                for name, task in TASKS.items():
                    compare(f"6x32, {name}", [(this, 6, 32), (this, 6, 32, 1, task)], *timing)
            else:
                compare(case, [(pool, *map(int, case.split("x"))) for pool in (earlier, this)], *timing)
