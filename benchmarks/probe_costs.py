"""Measure each probe's time and peak memory over all inputs of an agent with d_model 128, on one core.

Run: python benchmarks/probe_costs.py [folded | hooks | PROBE ...]

The agent is untrained, so it has many errors and loops. Each probe runs in a process of its own. Its time leaves
out imports, and its memory includes them.
"""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import sortinterp as si
from sortinterp.models.adapter import Adapter
from sortinterp.models.configs import agent_architecture
from sortinterp.probes.hooks import untrained


class Case(NamedTuple):
    probe: str
    length: int
    path: str


CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "capture": lambda agent, inputs: si.capture(agent, inputs, sites=["resid_post", "pattern"]),
    "patch": lambda agent, inputs: si.patch(agent, inputs, inputs[:, ::-1], positions=[0, 7]),
    "ablate": lambda agent, inputs: si.ablate(agent, inputs, method="mean", positions=[0, 7]),
    "linear_probe": lambda agent, inputs: si.linear_probe(agent, inputs),
    "certify": lambda agent, inputs: si.certify(si.reference_agent(agent.length)),  # one that has no early exit
}
FOLDED = ["evaluate", "evaluate_inputs", "attention_rows", "causal_tests", "failures"]
HOOKED = ["evaluate", "causal_tests", "capture", "patch", "ablate", "logit_lens", "logit_attribution", "linear_probe"]
CASES = [
    *(Case(probe, 8, "folded") for probe in FOLDED),
    Case("evaluate", 9, "folded"),
    Case("certify", 10, "folded"),
    *(Case(probe, 8, "hooks") for probe in HOOKED),
]


def measure(case: Case) -> tuple[float, float]:
    """CPU seconds, and the process's peak memory in MB."""
    import pandas  # noqa: F401 (so that its import is not timed)

    agent = si.Agent(untrained(agent_architecture(case.length, 128), Adapter.for_agent(case.length), seed=0).network)
    if case.path == "hooks":
        agent.model.add_hook("hook_embed", lambda value, hook: None)
    probe = getattr(si, case.probe)
    inputs = si.permutations(case.length) if case.path == "hooks" else None
    start = time.process_time()
    CALLS[case.probe](agent, inputs) if case.probe in CALLS else probe(agent)
    elapsed = time.process_time() - start
    return elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main(wanted: list[str]) -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    known = {word for case in CASES for word in (case.probe, case.path)}
    if unknown := set(wanted) - known:
        sys.exit(f"unknown: {', '.join(sorted(unknown))}. Choose from: {', '.join(sorted(known))}.")
    print("probe              length  path    seconds  peak MB")
    for case in CASES:
        if not wanted or case.probe in wanted or case.path in wanted:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, megabytes = pool.submit(measure, case).result()
            print(f"{case.probe:<18} {case.length:>6}  {case.path:<6} {seconds:>8.2f} {megabytes:>8.0f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
