"""What the extensions study measures on one agent, as the columns of a row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sortinterp.models.agent import Agent
from sortinterp.models.folding import fold
from sortinterp.probes.causal import causal_tests
from sortinterp.probes.circuit_tables import circuits
from sortinterp.probes.compression import prune, quantize
from sortinterp.probes.evaluation import evaluate
from sortinterp.probes.head_ablation import ablate_heads
from sortinterp.studies.extensions_design import EARLY_STEP, LEVELS
from sortinterp.studies.extensions_questions import RANKS
from sortinterp.tasks.permutations import descents, permutations
from sortinterp.training.runs import initial_agent

Row = dict[str, Any]
SAMPLES = 4096  # the inputs of the causal tests and ablations
HEAD_COLUMNS = ("accuracy_best_alone", "accuracy_without_least", "division", "division_null", "opposed")
COMPRESSION_COLUMNS = (
    "method",
    "level",
    "accuracy",
    "accuracy_before",
    "accuracy_null",
    "order",
    "order_before",
    "order_null",
)


def _samples(agent: Agent) -> np.ndarray:
    return permutations(agent.length, SAMPLES)


def _untrained(agent: Agent) -> Agent:
    return initial_agent(agent.network.architecture, agent.training.seed or 0)


def causes(agent: Agent) -> Row:
    """The causal tests that the width paper's account predicts an agent to pass."""
    tests = causal_tests(agent, _samples(agent)).set_index("test")
    paths = {f"accuracy_{test}": tests.accuracy[test] for test in ("qk_token_only", "ov_position_only")}
    donors = tests.donor_accuracy
    return paths | {"donor_accuracy": donors["transplant"], "donor_accuracy_null": donors["baseline"]}


def tables(agent: Agent) -> Row:
    """The ranks of a one-head agent's tables, and OV's likeness to adjacent differences, beside those it began with."""
    row = {}
    for suffix, model in (("", agent), ("_null", _untrained(agent))):
        summary = circuits(model).summary.iloc[0]
        row |= {f"{name}{suffix}": summary[name] for name in RANKS} | {f"cosine{suffix}": abs(summary.adjacent_cosine)}
    return row


def movement(agent: Agent) -> Row:
    """The root mean square change of the folded tables in the first updates, without what softmax ignores."""
    before, after = fold(_untrained(agent)), fold(agent.snapshots[EARLY_STEP])
    qk = (after.qk - before.qk).reshape(-1, agent.length)  # a row's token part, and then its position part
    changes = {"qk_moved": qk, "ov_moved": after.ov - before.ov}
    return {name: float(np.sqrt(change.var(axis=-1).mean())) for name, change in changes.items()}


def division(by_swap: pd.DataFrame) -> float:
    """How many more choices change if the most needed head is removed for each swap, and not one head for all.

    It is zero if the heads are copies, and if one head is the most needed for every swap.
    """
    changed = (by_swap.changed.fillna(0) * by_swap.inputs).to_numpy().reshape(-1, by_swap.swap.nunique())
    return float((changed.max(axis=0).sum() - changed.sum(axis=1).max()) / by_swap.inputs.sum() * len(changed))


def heads(agent: Agent) -> Row:
    """How far the heads, or the layers, of an agent share its work."""
    samples = _samples(agent)
    ablated = ablate_heads(agent, samples)
    return {
        "accuracy_best_alone": ablated.accuracy_alone.max(),
        "accuracy_without_least": ablated.accuracy_without.max(),
        "division": division(ablate_heads(agent, samples, by_swap=True)),
        "division_null": division(ablate_heads(_untrained(agent), samples, by_swap=True)),
        "opposed": float(evaluate(agent, samples).heads.orientation.nunique() > 1),
    }


def agreement(agent: Agent, others: Sequence[Agent]) -> Row:
    """The share of its choices that an agent has in common with each of `others`, and what chance gives."""
    samples = _samples(agent)
    actions, correct = agent.act(samples), descents(samples)
    shared = np.mean([other.act(samples) == actions for other in others])
    return {"agreement": shared, "agreement_null": (1 / correct.sum(axis=1)).mean()}


def compression(agent: Agent) -> list[Row]:
    """Accuracy and order at each level of pruning and of quantisation."""
    before, rows = evaluate(agent), []
    fixed = {"accuracy_before": before.accuracy, "accuracy_null": before.accuracy_null}
    fixed |= {"order_before": before.order, "order_null": before.order_null}
    for method, levels in LEVELS.items():
        for level in levels:
            after = evaluate(prune(agent, level) if method == "prune" else quantize(agent, int(level)))
            rows.append({"method": method, "level": level, "accuracy": after.accuracy, "order": after.order} | fixed)
    return rows
