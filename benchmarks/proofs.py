"""Train an agent with the recipe for long sequences, repair it and prove it right, timing each stage.

Usage: python benchmarks/proofs.py [--length 12] [--seed 0] [--steps N] [--time-limit 600] [--out FOLDER]
"""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.training.ppo.settings import LONG_SEQUENCE_STEPS, LONG_SEQUENCES


@contextmanager
def timed(stage: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{stage}: {time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} CPU s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--time-limit", type=float, default=600)
    parser.add_argument("--out", type=Path, help="a folder in which to save the repaired agent")
    given = parser.parse_args()
    length, steps = given.length, given.steps or LONG_SEQUENCE_STEPS.get(given.length, 500_000 * given.length)

    with timed("in all"):
        with timed(f"PPO, {steps:,} steps"):
            agent = si.train_agent(agent_architecture(length, 32), steps, seed=given.seed, **LONG_SEQUENCES)
        with timed("evaluation and search"):
            scores, found = si.evaluate(agent), si.certify(agent, method="search")
        print(f"  {scores.wrong} errors in {scores.n_inputs:,} inputs; counterexample: {found.counterexample}")
        with timed("repair and proof"):
            repaired = si.repair(agent, time_limit=given.time_limit)
    verdict = "proved" if repaired.training.settings["repair"]["proved"] else "NOT proved"
    print(f"{verdict} on all {math.factorial(length) - 1:,} inputs, after {repaired.training.steps:,} steps of repair")
    print(f"order: {scores.order:.3f} before, {si.evaluate(repaired).order:.3f} after")
    if given.out:
        repaired.save(given.out / f"agent-length{length}-repaired.safetensors")


if __name__ == "__main__":
    main()
