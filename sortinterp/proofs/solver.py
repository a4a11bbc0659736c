"""Working through the cases of a proof on several threads, until all are closed, one is refuted or time is up."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from sortinterp.cores import available_cores
from sortinterp.models.folding import Folded
from sortinterp.progress import progress_bar
from sortinterp.proofs.milp import Case, Outcome, first_cases, solve, split
from sortinterp.proofs.search import Examiner

_LONGEST_SOLVE = 10.0  # seconds; a solve cannot be interrupted, so this is how long a thread can outlive Ctrl-C
_TICK_SECONDS = 0.1


def prove(folded: Folded, examiner: Examiner, deadline: float, workers: int | None, progress: bool | None) -> float:
    """The share of the cases that were closed. Any counterexample is left in `examiner`.

    Results are read in the order of the cases, so the number of workers does not change which one is found.
    """
    cases = first_cases(folded.length)
    examiners = [Examiner(examiner.policy) for _ in cases]
    wanted = [True] * len(cases)

    def work(index: int) -> bool:
        closed = close(
            folded, cases[index], examiners[index], lambda: deadline - time.monotonic() if wanted[index] else 0
        )
        if examiners[index].counterexample is not None:
            wanted[index:] = [False] * (len(cases) - index)
        return closed

    pool, closed = ThreadPoolExecutor(workers or available_cores(), "sortinterp"), 0
    try:
        with progress_bar(len(cases), "proving", "case", progress, leave=False) as bar:
            for future, account in zip([pool.submit(work, i) for i in range(len(cases))], examiners, strict=True):
                closed += _result(future, deadline)
                examiner.include(account)
                if examiner.counterexample is not None:
                    break
                bar.update(1)
    finally:
        wanted[:] = [False] * len(cases)
        pool.shutdown(wait=False, cancel_futures=True)
    return closed / len(cases)


def _result(future: Future[bool], deadline: float) -> bool:
    """Wait in short spells, since on some systems Ctrl-C cannot break a long one."""
    while not future.done() and time.monotonic() < deadline:
        wait([future], _TICK_SECONDS)
    return future.done() and future.result()


def close(folded: Folded, case: Case, examiner: Examiner, seconds_left: Callable[[], float]) -> bool:
    """Whether the case was shown to hold no error. The solver only proposes errors: the agent itself is the judge."""
    pending = [case]
    while pending:
        if (seconds := seconds_left()) <= 0:
            return False
        case = pending.pop()
        found = case.only_input or solve(folded, case, min(seconds, _LONGEST_SOLVE))
        if isinstance(found, tuple) and list(found) != sorted(found):
            examiner.run(np.array([found]))
            if examiner.counterexample is not None:
                return False
            case = case.without(found)
        if found is not Outcome.INFEASIBLE and case.only_input is None:
            pending += split(folded, case)
    return True
