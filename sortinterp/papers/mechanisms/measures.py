"""What the mechanisms study measures, as its tables."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import sortinterp as si
from sortinterp.models.calling import logits_function
from sortinterp.models.loading import open_model
from sortinterp.papers.cells import accurate, where
from sortinterp.papers.mechanisms import design, generating
from sortinterp.papers.mechanisms.claims import answers
from sortinterp.papers.mechanisms.design import LONG, SHORT, STEPS_BEFORE_GROWING, WIDTH, folder
from sortinterp.papers.workspace import Row, Workspace
from sortinterp.training.ppo.settings import LONG_SEQUENCES

SAMPLES = 2000  # the inputs of each kind on which a long agent is scored
_SCORES = ("accuracy", "order", "vote_order", "top1")
_KEPT = (*_SCORES, *(f"{name}_null" for name in _SCORES), "accuracy_ceiling", "sorted_share")
_AGENT = ["length", "d_model", "seed", "path"]


def _scores(agent: si.Agent, inputs: Any = None) -> Row:
    scores = si.evaluate(agent, inputs).to_dict()
    return {name: scores[name] for name in _KEPT}


def snapshots(agent: si.Agent) -> list[Row]:
    """An agent's scores at each snapshot, and at the end."""
    stages = agent.snapshots | {design.STEPS[agent.length]: agent}
    return [{"step": step} | _scores(each) for step, each in stages.items()]


def ladder(agent: si.Agent) -> Row:
    """The simplest rung that describes an agent, its nearest named rule, and the agreement of each rung."""
    found = si.explain(agent, progress=False)
    short = found.ladder[found.ladder.name != "votes"]
    rules, fitted = short[short.numbers == 0], short[short.numbers > 0]
    is_named = found.best in set(rules.name)
    return {
        "rung": "named rule" if is_named else found.best,
        "rule": rules.name.iloc[0],
        "is_named": is_named,
        "is_short": found.best in set(short.name),
        "agreement": short.agreement.max(),
        "agreement_null": short.agreement_null.iloc[0],
        "named rule": rules.agreement.iloc[0],
    } | dict(zip(fitted.name, fitted.agreement, strict=True))


def without_mask(agent: si.Agent) -> Row:
    """An agent's weights in a `HookedTransformer` with no causal mask: its accuracy, and how far its logits move."""
    config = si.agent_config(agent.length, agent.model.cfg.d_model, attention_dir="bidirectional")
    twin, inputs = si.train_agent(config, 0, progress=False).model, si.permutations(agent.length)
    twin.load_state_dict(agent.model.state_dict())
    masked, unmasked = (logits_function(model)(inputs) for model in (agent.model, twin))
    is_right = agent.task.correct(inputs)[np.arange(len(inputs)), unmasked[:, -1].argmax(axis=1)]
    change = np.abs(unmasked - masked).max(axis=(0, 2))
    return {"unmasked": is_right.mean(), "last_change": change[-1], "first_change": change[0]}


def growth(seed: int, budgets: tuple[int, ...]) -> list[Row]:
    """A short agent grown to the long length, as it is and trained on, beside agents trained afresh."""
    train: Callable[..., si.Agent] = functools.partial(si.train_agent, seed=seed, progress=False, **LONG_SEQUENCES)
    grown = si.grow(train(si.agent_config(SHORT, WIDTH), STEPS_BEFORE_GROWING), length=LONG)
    agents = {("grown", STEPS_BEFORE_GROWING): grown}
    for steps in budgets:
        agents["grown", steps] = train(grown, steps - STEPS_BEFORE_GROWING)
        agents["afresh", steps] = train(si.agent_config(LONG, WIDTH), steps)
    uniform, near = (grown.task.sample(np.random.default_rng(0), SAMPLES, share) for share in (0.0, 1.0))
    return [
        {"method": method, "steps": steps, "seed": seed, **_scores(agent, uniform)}
        | {"near_accuracy": si.evaluate(agent, near).accuracy, "near_accuracy_null": grown.task.correct(near).mean()}
        | {"agreement": np.mean(agent.act(uniform) == grown.act(uniform))}
        for (method, steps), agent in agents.items()
    ]


def algorithm(model: Any) -> Row:
    """Whether a sorter counts or ranks, and the share of interchanges that each algorithm predicts at its best stage.

    The last stage is left out: it holds the logits, which any sorter may make nearly linear in the counts.
    """
    from sortinterp.explanations.sorters import explain_by_subspaces  # it imports torch

    has_targets = isinstance(model, si.Sorter) and len(model.task.targets) > 1
    found = explain_by_subspaces(model.for_target("sort") if has_targets else model)
    assert found.tests is not None
    tests, rows = found.tests, found.ladder.set_index("name")
    row: Row = {}
    is_last = (tests.layer == tests.layer.iloc[-1]) & (tests.site == tests.site.iloc[-1])
    tests = tests[~is_last & (tests.holds.isna() | (tests.holds == "variable"))]
    for name, verb in {"count": "counts", "rank": "ranks"}.items():
        own = tests[tests.name == name]
        row |= {verb: float(rows.fits[name] and own.fits.any()), name: max(own.interchange, default=0.0)}
        row[f"{name}_null"] = rows.interchange_null[name]
    place: Any = rows.loc["count", ["layer", "site", "dims"]] if row["counts"] else {}
    return row | {"sequence_accuracy": rows.agreement_null.iloc[0]} | dict(place)


def _stage(sorter: si.Sorter, step: int) -> Row:
    is_final = step == sorter.training.steps
    stage = sorter if is_final else sorter.snapshots[step]
    llc = si.estimate_llc(stage, seed=sorter.training.seed or 0, progress=False, **design.LLC)
    return {"step": step, "llc": llc.mean, "reliable": llc.reliable} | ({} if is_final else algorithm(stage))


def _of_topic(work: Workspace, topic: str, cells: Any) -> pd.DataFrame:
    """The runs of each of a topic's cells that this run has."""
    runs = [
        work.runs[name].assign(sweep=topic, cell=cell) for cell in cells if (name := folder(topic, cell)) in work.runs
    ]
    return pd.concat(runs, ignore_index=True) if runs else pd.DataFrame()


def _results(work: Workspace) -> pd.DataFrame:
    """Every agent of the sweeps."""
    parts = [work.runs[name].assign(sweep=name) for name in ("width", "recipe")]
    table = pd.concat(
        [*parts, _of_topic(work, "task", design.TASKS), _of_topic(work, "choice", design.CHOICES)], ignore_index=True
    )
    return table[list(dict.fromkeys(["sweep", "cell", *table.columns.drop("path"), "path"]))]


def _imitated(length: int, seed: int) -> Row:
    agent = si.imitate(si.agent_config(length, WIDTH), design.IMITATION_STEPS, seed=seed, progress=False)
    return {"length": length, "d_model": WIDTH, "seed": seed, "accuracy": si.evaluate(agent).accuracy} | ladder(agent)


def _algorithms(work: Workspace, results: pd.DataFrame) -> pd.DataFrame:
    """The ladder of each accurate agent. The others are listed without one."""
    parts = []
    for sweep, teacher in {"width": "sparse reward", "recipe": "shaped reward"}.items():
        agents = where(results, sweep=sweep)[[*_AGENT, "accuracy"]].assign(teacher=teacher)
        parts += [work.with_measured(accurate(agents), ladder, threads=1), agents.drop(accurate(agents).index)]
    cells = where(results, sweep="recipe")[["length", "seed"]].to_numpy().tolist()
    jobs = {f"length={length}-seed={seed}": functools.partial(_imitated, length, seed) for length, seed in cells}
    imitated = work.jobs("imitation", jobs, threads=1).drop(columns="job").assign(teacher="imitation")
    table = pd.concat([*parts, imitated]).astype({"is_named": float, "is_short": float})
    table = table.sort_values(["teacher", "length", "d_model", "seed"], ignore_index=True)
    return table[list(dict.fromkeys(["teacher", *table.columns.drop("path"), "path"]))]


def _growth(work: Workspace) -> pd.DataFrame:
    budgets = () if work.quick else design.BUDGETS
    jobs = {
        f"seed={seed}-budgets={budgets}": functools.partial(growth, seed, budgets) for seed in design.seeds(work.quick)
    }
    return work.jobs("growth", jobs).drop(columns="job")


def _sorters(work: Workspace) -> pd.DataFrame:
    runs = _of_topic(work, "sorter", design.SORTERS)[["cell", "vocab", "d_model", "steps", "seed", "path"]]
    return work.with_measured(runs, algorithm, threads=1)


def _generating(work: Workspace) -> pd.DataFrame:
    runs = _of_topic(work, "generating", design.GENERATING)
    runs = runs.reindex(columns=["cell", "n_layers", "unique", "seed", "sequence_accuracy", "path"])
    return work.with_measured(runs, generating.program, threads=1).reindex(columns=[*runs, *generating.PROGRAM_COLUMNS])


def _gaps(work: Workspace) -> pd.DataFrame:
    jobs = {
        f"{cell}-seed={seed}": functools.partial(generating.trained_on_gaps, cell, seed)
        for seed in (() if work.quick else design.SEEDS)
        for cell in design.WINDOWS
    }
    return work.jobs("gaps", jobs, threads=1).reindex(columns=generating.GAP_COLUMNS)


def _controls(work: Workspace) -> pd.DataFrame:
    """The same test on models whose algorithm is known, with the base sorter's length and values."""
    base = design.SORTER | design.SORTERS[design.BASE_SORTER]
    values, shape = range(base["vocab"]), {name: base[name] for name in ("length", "vocab", "n_layers", "d_model")}
    builders = {
        "compiled sort": lambda: si.rasp.compile(si.rasp.sort(), vocab=values, max_length=base["length"]),
        "untrained": lambda: si.train_sorter(si.sorter_config(**shape), steps=0, progress=False),
    }
    jobs = {name: lambda build=build: algorithm(build()) for name, build in builders.items()}
    return work.jobs("controls", jobs, threads=1).rename(columns={"job": "model"})


def _development(work: Workspace, sorters: pd.DataFrame) -> pd.DataFrame:
    """The base sorters at each snapshot, and at the end."""
    columns = ["seed", "step", "sequence_accuracy", "count", "count_null", "rank", "llc", "reliable"]
    base, parts = where(sorters, cell=design.BASE_SORTER), []
    for step in () if work.quick else (*design.SORTER_SNAPSHOTS, int(base.steps.iloc[0])):
        jobs = {path: lambda path=path, step=step: _stage(open_model(work.folder / path), step) for path in base.path}
        stages = work.jobs(f"stage-{step}", jobs, threads=1).set_index("job")
        parts.append(base.set_index("path").assign(**stages)[columns])
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=columns)


def tabulate(work: Workspace) -> dict[str, pd.DataFrame]:
    results, sorters = _results(work), _sorters(work)
    masked = where(results, sweep="task", cell=design.PLAIN)[[*_AGENT, "accuracy"]]
    measured = {
        "results": results,
        "training": work.with_measured(where(results, sweep="width")[_AGENT], snapshots).round(5),
        "algorithms": _algorithms(work, results),
        "mask": work.with_measured(masked, without_mask, threads=1),
        "growth": _growth(work),
        "sorters": sorters,
        "controls": _controls(work),
        "development": _development(work, sorters),
        "generating": _generating(work),
        "gaps": _gaps(work),
    }
    return measured | {"answers": answers(measured)}
