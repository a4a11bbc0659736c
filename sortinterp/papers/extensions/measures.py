"""What the extensions study measures on one agent, and its tables of those rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.models.folding import fold
from sortinterp.models.loading import open_model
from sortinterp.models.network import Network
from sortinterp.papers.cells import accurate, where
from sortinterp.papers.extensions import design
from sortinterp.papers.extensions.claims import RANKS, answers
from sortinterp.papers.extensions.design import LENGTH, LEVELS, WATCHED_UPDATES, WIDTH, recipe_agents
from sortinterp.papers.workspace import Row, Workspace
from sortinterp.training.ppo.runs import initial_agent

SAMPLES = 4096  # the inputs of the causal tests and ablations
HEAD_COLUMNS = ("accuracy_best_alone", "accuracy_without_least", "division", "opposed")
_HEAD_NULLS = [f"{name}_null" for name in HEAD_COLUMNS]
_IMITATION_STEPS = 2000
_COMPRESSED = [score + suffix for score in ("accuracy", "order") for suffix in ("", "_before", "_null")]


def _samples(agent: si.Agent) -> np.ndarray:
    return si.permutations(agent.length, samples=SAMPLES)


def causes(agent: si.Agent) -> Row:
    """The causal tests that the width paper's account predicts an agent to pass."""
    tests = si.causal_tests(agent, _samples(agent)).set_index("test")
    paths = {f"accuracy_{test}": tests.accuracy[test] for test in ("qk_token_only", "ov_position_only")}
    donors = tests.donor_accuracy
    return paths | {"donor_accuracy": donors["transplant"], "donor_accuracy_null": donors["baseline"]}


def search(agent: si.Agent) -> Row:
    """Whether a search for hard inputs finds an error. Finding none proves nothing."""
    return {"refuted": float(si.certify(agent, method="search", time_limit=None, progress=False).holds is False)}


def tables(agent: si.Agent) -> Row:
    """The ranks of a one-head agent's tables, and OV's likeness to adjacent differences, beside those it began with."""
    row: Row = {}
    for suffix, model in (("", agent), ("_null", initial_agent(agent.network.architecture, agent.training.seed or 0))):
        summary = si.circuits(model).summary.iloc[0]
        row |= {f"{name}{suffix}": summary[name] for name in RANKS} | {f"cosine{suffix}": abs(summary.adjacent_cosine)}
    return row


def _changes(before: si.Agent, after: si.Agent) -> list[float]:
    """The mean square change of QK and of OV, without what softmax ignores."""
    old, new = fold(before), fold(after)
    qk = (new.qk - old.qk).reshape(-1, before.length)  # a row's token part, and then its position part
    return [change.var(axis=-1).mean() for change in (qk, new.ov - old.ov)]


def speeds(agent: si.Agent) -> Row:
    """The root mean square change of the folded tables in one update: the first, and all that were watched."""
    changes = np.array([_changes(agent.snapshots[start], agent.snapshots[end]) for start, end in WATCHED_UPDATES])
    names = ("qk_first_speed", "ov_first_speed", "qk_speed", "ov_speed")
    return dict(zip(names, np.sqrt([*changes[0], *changes.mean(axis=0)]), strict=True))


def side_by_side(agents: Sequence[si.Agent]) -> si.Agent:
    """One agent with a head from each of several one-head agents of one shape. Its logits are the sum of theirs."""
    shape, parts, count = agents[0].network.architecture, [each.network.weights() for each in agents], len(agents)
    joined = dataclasses.replace(shape, n_heads=count, d_model=count * shape.d_model)
    weights = {}
    for name, size in joined.parameter_shapes().items():
        arrays, kind = [part[name] for part in parts], name.rpartition(".")[2]
        if kind in ("W_Q", "W_K", "W_V", "W_O"):  # each head reads and writes only its own part of the residual stream
            flip = (0, 1, 2) if kind == "W_O" else (0, 2, 1)
            blocks = block_diag(*(array.transpose(flip)[0] for array in arrays))
            weights[name] = blocks.reshape(count, shape.d_head, -1).transpose(flip).reshape(size)
        elif kind == "b_U":
            weights[name] = np.sum(arrays, axis=0)
        else:
            weights[name] = np.concatenate(arrays, axis=1 if kind in ("W_E", "W_pos") else 0)
    return si.Agent(Network(joined, weights))


def division(by_swap: pd.DataFrame) -> float:
    """How many more choices change if the most needed head is removed for each swap, and not one head for all.

    It is zero if the heads are copies, and if one head is the most needed for every swap.
    """
    changed = (by_swap.changed.fillna(0) * by_swap.inputs).to_numpy().reshape(-1, by_swap.swap.nunique())
    return float((changed.max(axis=0).sum() - changed.sum(axis=1).max()) / by_swap.inputs.sum() * len(changed))


def heads(agent: si.Agent) -> Row:
    """How far the heads, or the layers, of an agent share its work."""
    samples = _samples(agent)
    ablated = si.ablate_heads(agent, samples)
    return {
        "accuracy_best_alone": ablated.accuracy_alone.max(),
        "accuracy_without_least": ablated.accuracy_without.max(),
        "division": division(si.ablate_heads(agent, samples, by_swap=True)),
        "opposed": float(si.evaluate(agent, samples).heads.orientation.nunique() > 1),
    }


def agreement(agent: si.Agent, others: Sequence[si.Agent]) -> Row:
    """The share of its choices that an agent has in common with each of `others`, and what chance gives."""
    samples = _samples(agent)
    actions, correct = agent.act(samples), agent.task.correct(samples)
    shared = np.mean([other.act(samples) == actions for other in others])
    return {"agreement": shared, "agreement_null": (1 / correct.sum(axis=1)).mean()}


def compression(agent: si.Agent) -> list[Row]:
    """Accuracy and order at each level of pruning and of quantisation."""
    before, rows = si.evaluate(agent), []
    fixed: Row = {"accuracy_before": before.accuracy, "accuracy_null": before.accuracy_null}
    fixed |= {"order_before": before.order, "order_null": before.order_null}
    for method, levels in LEVELS.items():
        for level in levels:
            after = si.evaluate(si.prune(agent, level) if method == "prune" else si.quantize(agent, int(level)))
            rows.append({"method": method, "level": level, "accuracy": after.accuracy, "order": after.order} | fixed)
    return rows


def _with_heads_apart(work: Workspace, several: pd.DataFrame, single: pd.DataFrame) -> pd.DataFrame:
    """Add the baselines of the head measures: those of as many one-head agents, trained apart and joined afterwards."""
    paths, nulls = where(single, length=LENGTH, d_model=WIDTH).sort_values("seed").path, []
    agents = [open_model(work.folder / path) for path in paths]
    for seed, count in zip(several.seed, several.n_heads, strict=True):
        joined = side_by_side([agents[(seed + head) % len(agents)] for head in range(count)])
        nulls.append({f"{name}_null": value for name, value in heads(joined).items()})
    return several.join(pd.DataFrame(nulls, several.index))


def _results(work: Workspace) -> pd.DataFrame:
    """Every PPO agent."""
    recipe, shapes = (work.runs[name].assign(sweep=name) for name in ("recipe", "shapes"))
    single = work.with_measured(work.with_measured(where(recipe, n_heads=1), causes), tables)
    single = single.join(work.with_measured(where(single, d_model=WIDTH), search).set_index("path").refuted, "path")
    several = _with_heads_apart(work, work.with_measured(recipe[recipe.n_heads > 1], heads), single)
    shapes = work.with_measured(work.with_measured(shapes, tables), speeds)
    table = pd.concat([single, several, shapes])
    table = table.sort_values(["sweep", "length", "n_heads", "d_model", "d_head", "learning_rate", "seed"])
    columns = dict.fromkeys(["sweep", *table.columns.drop("path"), *HEAD_COLUMNS, *_HEAD_NULLS, "path"])
    return table.reindex(columns=list(columns)).reset_index(drop=True)


def _imitated(work: Workspace, seed: int, n_layers: int) -> dict[str, Any]:
    architecture = agent_architecture(LENGTH, WIDTH, n_layers=n_layers)
    build = functools.partial(si.imitate, architecture, _IMITATION_STEPS, seed=seed, progress=False)
    agent, path = work.model(f"imitation-n_layers={n_layers}-seed={seed}", build)
    row = {"n_layers": n_layers, "seed": seed, "steps": _IMITATION_STEPS, "path": path}
    row |= si.evaluate(agent).to_dict() | causes(agent)
    return row | (tables(agent) if n_layers == 1 else heads(agent))


def _teachers(work: Workspace, results: pd.DataFrame) -> pd.DataFrame:
    """The agents of the base length and width: those that reward taught, and those that imitation did."""
    rewarded = where(recipe_agents(results), length=LENGTH, d_model=WIDTH)
    jobs = {
        f"n_layers={layers}-seed={seed}": functools.partial(_imitated, work, seed, layers)
        for layers in ((1,) if work.quick else (1, 2))
        for seed in rewarded.seed
    }
    taught = work.jobs("imitation", jobs, threads=1).drop(columns="job")
    shared = [name for name in taught if name in rewarded]
    table = pd.concat(
        [rewarded[shared].assign(teacher="reward"), taught.assign(teacher="imitation")], ignore_index=True
    )

    peers = {seed: open_model(work.folder / path) for seed, path in zip(rewarded.seed, rewarded.path, strict=True)}
    agreements = [  # an agent of the same seed began with the same weights
        agreement(open_model(work.folder / path), [peer for other, peer in peers.items() if other != seed])
        for seed, path in zip(table.seed, table.path, strict=True)
    ]
    leads = {f"{score}_lead": table[score] - table[f"{score}_null"] for score in ("order", "top1")}
    table = table.assign(**leads).join(pd.DataFrame(agreements))
    columns = dict.fromkeys(["teacher", *table.columns.drop("path"), *HEAD_COLUMNS, "path"])
    return table.reindex(columns=list(columns))


def _compression(work: Workspace, results: pd.DataFrame) -> pd.DataFrame:
    """The accurate agents of the base length, pruned and quantised."""
    agents = accurate(where(recipe_agents(results), length=LENGTH))
    chosen = agents.loc[agents.d_model.isin(design.COMPRESSED_WIDTHS), ["d_model", "seed", "path"]]
    table = work.with_measured(chosen, compression)
    return table.reindex(columns=["d_model", "seed", "method", "level", *_COMPRESSED])  # also where none is accurate


def _repair(work: Workspace, source: Any) -> dict[str, Any]:
    build = functools.partial(
        si.repair,
        open_model(work.folder / source.path),
        every_move=False,
        workers=work.resources.workers,
        progress=False,
    )
    agent, path = work.model(f"repaired-{source.path}", build)
    row = {"length": source.length, "seed": source.seed, "proved": agent.training.settings["repair"]["proved"]}
    return row | si.evaluate(agent).to_dict() | {"source": source.path, "path": path}


def _repairs(work: Workspace, results: pd.DataFrame) -> pd.DataFrame:
    """The most accurate agent of each length, repaired. These are no PPO results, and answer no question."""
    sources = (design.most_accurate(cell) for _, cell in where(recipe_agents(results), d_model=WIDTH).groupby("length"))
    jobs = {source.path: functools.partial(_repair, work, source) for source in sources}
    return work.jobs("repairs", jobs, threads=1).drop(columns="job")


def tabulate(work: Workspace) -> dict[str, pd.DataFrame]:
    results = _results(work)
    measured = {"results": results, "teachers": _teachers(work, results), "compression": _compression(work, results)}
    return measured | {"answers": answers(measured), "repairs": _repairs(work, results)}
