"""Train agents by the recipes for long sequences, then repair and prove them, with the CPU time of each seed.

Usage: python benchmarks/proofs.py [--length 12] [--seed 0 ...] [--no-repair] [--workers 2] [--out FOLDER]

Each seed runs on one thread, in a process of its own. With --out, its agents and figures are kept there, and the same
command goes on from the seeds that are done.
"""

import argparse
import functools
import json
import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.training.ppo.settings import LONG_SEQUENCE_STEPS, LONG_SEQUENCES

INPUTS = 1000

# The recipe for length 32, as in docs/long-sequences.md.
SHARED = LONG_SEQUENCES | {"gamma": 0, "update_epochs": 2, "max_episode_steps": 512}
STAGES = [
    {"steps": 20_000_000, "num_envs": 32, "learning_rate": 4e-3, "ent_coef": 0.3},
    {"steps": 40_000_000, "num_envs": 32, "learning_rate": 3e-3, "ent_coef": 0.2},
    {"steps": 20_000_000, "num_envs": 64, "learning_rate": 3e-4, "ent_coef": 0},
]


def trained(length: int, seed: int, steps: int | None) -> si.Agent:
    if steps or length <= max(LONG_SEQUENCE_STEPS):
        steps = steps or LONG_SEQUENCE_STEPS.get(length, 500_000 * length)
        return si.train_agent(agent_architecture(length, 32), steps, seed=seed, progress=False, **LONG_SEQUENCES)
    agent = si.train_agent(agent_architecture(length, 64), seed=seed, progress=False, **SHARED | STAGES[0])
    for stage in STAGES[1:]:
        agent = si.train_agent(si.grow(agent, length=length), progress=False, **stage)
    return agent


def sorted_count(agent: si.Agent, seed: int, nearly_sorted: float) -> int:
    inputs = agent.task.sample(np.random.default_rng(seed), INPUTS, nearly_sorted)
    return round(INPUTS * si.evaluate(agent, inputs).sorted_share)


def measure(given: argparse.Namespace, seed: int) -> dict[str, Any]:
    start = time.process_time()
    agent = trained(given.length, seed, given.steps)
    row: dict[str, Any] = {"seed": seed, "ppo_cpu_s": time.process_time() - start}
    row |= {"random": sorted_count(agent, seed, 0), "nearly_sorted": sorted_count(agent, seed, 1)}
    row["search_finds_error"] = si.certify(agent, method="search").holds is False
    if given.out:
        agent.save(given.out / f"length{given.length}-seed{seed}.safetensors")
    if given.repair:
        before = time.process_time()
        agent = si.repair(agent, time_limit=given.time_limit, workers=1, progress=False)
        row |= {"repair_cpu_s": time.process_time() - before, "repair_steps": agent.training.steps}
        row["proof"] = agent.training.settings["repair"]["proof"] or "none"
        if given.out:
            agent.save(given.out / f"length{given.length}-seed{seed}-repaired.safetensors")
    return row | {"all_cpu_s": time.process_time() - start}


def result(given: argparse.Namespace, seed: int) -> dict[str, Any]:
    """A seed's figures, from the folder if they are there."""
    path = given.out and given.out / f"length{given.length}-seed{seed}{'-repaired' * given.repair}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    with threadpool_limits(1):
        row = measure(given, seed)
    if path:
        path.with_suffix(".part").write_text(json.dumps(row))
        path.with_suffix(".part").replace(path)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=12)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, help="of the one-stage recipe, at any length; use another folder")
    parser.add_argument("--repair", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--time-limit", type=float, default=600, help="seconds for a seed's repair and proof")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a folder for the agents and their figures")
    given = parser.parse_args()
    if given.out:
        given.out.mkdir(parents=True, exist_ok=True)
    si.train_agent(agent_architecture(4, 8), 1024, reward="shaped")  # compiles the kernel, if it is not cached
    with multiprocessing.get_context("spawn").Pool(given.workers, maxtasksperchild=1) as pool:
        table = pd.DataFrame(pool.imap(functools.partial(result, given), given.seed))
    print(table.round(1).to_string(index=False))
    print(f"{(table.random == INPUTS).sum()} of {len(table)} sort all {INPUTS:,} random inputs after PPO")
    if given.repair:
        print(f"{(table.proof != 'none').sum()} of {len(table)} are repaired and proved")


if __name__ == "__main__":
    main()
