"""Where the width paper stopped: longer sequences, imitation, heads, layers, compression, and why width helps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pandas as pd

from sortinterp.models.agent import Agent
from sortinterp.models.configs import agent_architecture
from sortinterp.papers.extensions import design, measures
from sortinterp.papers.extensions.claims import extensions_answers
from sortinterp.papers.extensions.design import LENGTH, WIDTH, accurate, recipe_agents, where
from sortinterp.papers.extensions.measures import chosen_agents
from sortinterp.papers.extensions.page import extensions_page
from sortinterp.papers.study import Study, Sweep
from sortinterp.papers.workspace import Workspace
from sortinterp.probes.evaluation import evaluate
from sortinterp.proofs.repair import repair
from sortinterp.studies.answers import FEWEST_SEEDS
from sortinterp.training.imitation import imitate
from sortinterp.workflows.loading import load

_IMITATION_STEPS = 2000
_HEAD_NULLS = [f"{name}_null" for name in measures.HEAD_COLUMNS]


def _sweeps(quick: bool) -> dict[str, Sweep]:
    """The quick grid is a part of the full one, so a full run in the same folder keeps its agents."""
    seeds = design.SEEDS[:FEWEST_SEEDS] if quick else design.SEEDS
    recipe = {length: design.recipe(length) | {"length": length, "seed": seeds} for length in design.LENGTHS}
    base = recipe[LENGTH] | {"d_model": WIDTH}
    paper: dict[str, Any] = {"length": design.SHAPE_LENGTH, "steps": design.SHAPE_STEPS, "seed": seeds}
    paper["snapshots"] = [step for update in design.WATCHED_UPDATES for step in update]
    widths = design.SHAPE_WIDTHS[::2] if quick else design.SHAPE_WIDTHS
    shapes = [paper | {"d_model": widths, "d_head": widths}]
    if quick:
        return {"recipe": Sweep("agent", [base]), "shapes": Sweep("agent", shapes)}
    lengths = [cell | {"d_model": design.WIDTHS} for cell in recipe.values()]
    return {
        "recipe": Sweep(
            "agent", [*lengths, base | {"d_model": design.COMPRESSED_WIDTHS}, base | {"n_heads": design.HEADS}]
        ),
        "shapes": Sweep("agent", [*shapes, paper | {"d_model": widths, "learning_rate": design.RATES}]),
    }


def _measured(work: Workspace, runs: pd.DataFrame, measure: Callable[[Agent], Any], **options: Any) -> pd.DataFrame:
    """`runs`, with the columns that `measure` gives for each agent."""
    if runs.empty:
        return runs
    jobs = {path: lambda path=path: measure(load(work.folder / path)) for path in runs.path}
    return runs.merge(work.jobs(measure.__name__, jobs, **options).rename(columns={"job": "path"}), on="path")


def _with_heads_apart(work: Workspace, several: pd.DataFrame, single: pd.DataFrame) -> pd.DataFrame:
    """Add the nulls of the head measures: those of as many one-head agents, trained apart and joined afterwards."""
    paths, nulls = where(single, length=LENGTH, d_model=WIDTH).sort_values("seed").path, []
    agents = [load(work.folder / path) for path in paths]
    for seed, count in zip(several.seed, several.n_heads, strict=True):
        joined = measures.side_by_side([agents[(seed + head) % len(agents)] for head in range(count)])
        nulls.append({f"{name}_null": value for name, value in measures.heads(joined).items()})
    return several.join(pd.DataFrame(nulls, several.index))


def _results(work: Workspace) -> pd.DataFrame:
    """Every PPO agent."""
    recipe, shapes = (work.runs[name].assign(sweep=name) for name in ("recipe", "shapes"))
    single = _measured(work, _measured(work, where(recipe, n_heads=1), measures.causes), measures.tables)
    single = single.join(
        _measured(work, where(single, d_model=WIDTH), measures.search).set_index("path").refuted, "path"
    )
    several = _with_heads_apart(work, _measured(work, recipe[recipe.n_heads > 1], measures.heads), single)
    shapes = _measured(work, _measured(work, shapes, measures.tables), measures.speeds)
    table = pd.concat([single, several, shapes])
    table = table.sort_values(["sweep", "length", "n_heads", "d_model", "d_head", "learning_rate", "seed"])
    columns = dict.fromkeys(["sweep", *table.columns.drop("path"), *measures.HEAD_COLUMNS, *_HEAD_NULLS, "path"])
    return table.reindex(columns=list(columns)).reset_index(drop=True)


def _imitated(work: Workspace, seed: int, n_layers: int) -> dict[str, Any]:
    architecture = agent_architecture(LENGTH, WIDTH, n_layers=n_layers)
    build = functools.partial(imitate, architecture, _IMITATION_STEPS, seed=seed, progress=False)
    agent, path = work.model(f"imitation-n_layers={n_layers}-seed={seed}", build)
    row = {"n_layers": n_layers, "seed": seed, "steps": _IMITATION_STEPS, "path": path}
    row |= evaluate(agent).to_dict() | measures.causes(agent)
    return row | (measures.tables(agent) if n_layers == 1 else measures.heads(agent))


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

    peers = {seed: load(work.folder / path) for seed, path in zip(rewarded.seed, rewarded.path, strict=True)}
    agreements = [  # an agent of the same seed began with the same weights
        measures.agreement(load(work.folder / path), [peer for other, peer in peers.items() if other != seed])
        for seed, path in zip(table.seed, table.path, strict=True)
    ]
    leads = {f"{score}_lead": table[score] - table[f"{score}_null"] for score in ("order", "top1")}
    table = table.assign(**leads).join(pd.DataFrame(agreements))
    columns = dict.fromkeys(["teacher", *table.columns.drop("path"), *measures.HEAD_COLUMNS, "path"])
    return table.reindex(columns=list(columns))


def _compression(work: Workspace, results: pd.DataFrame) -> pd.DataFrame:
    """The accurate agents of the base length, pruned and quantised."""
    agents = accurate(where(recipe_agents(results), length=LENGTH))
    chosen = agents.loc[agents.d_model.isin(design.COMPRESSED_WIDTHS), ["d_model", "seed", "path"]]
    table = _measured(work, chosen, measures.compression)
    return table.reindex(columns=["d_model", "seed", *measures.COMPRESSION_COLUMNS])  # also where none is accurate


def _repaired(work: Workspace, source: Any) -> dict[str, Any]:
    build = functools.partial(repair, load(work.folder / source.path), workers=work.resources.workers, progress=False)
    agent, path = work.model(f"repaired-{source.path}", build)
    proved, scores = agent.training.settings["repair"]["proved"], evaluate(agent).to_dict()
    return {
        "length": source.length,
        "seed": source.seed,
        "proved": proved,
        **scores,
        "source": source.path,
        "path": path,
    }


def _repairs(work: Workspace, results: pd.DataFrame) -> pd.DataFrame:
    """The most accurate agent of each length, repaired. These are no PPO results, and answer no question."""
    sources = (design.most_accurate(cell) for _, cell in where(recipe_agents(results), d_model=WIDTH).groupby("length"))
    jobs = {source.path: functools.partial(_repaired, work, source) for source in sources}
    return work.jobs("repairs", jobs, threads=1).drop(columns="job")


def _tabulate(work: Workspace) -> dict[str, pd.DataFrame]:
    results = _results(work)
    tables = {"results": results, "teachers": _teachers(work, results), "compression": _compression(work, results)}
    return tables | {"answers": extensions_answers(tables), "repairs": _repairs(work, results)}


STUDY = Study(
    sweeps=_sweeps,
    tabulate=_tabulate,
    claims=lambda tables: [],  # the paper makes no claim on these questions
    page=extensions_page,
    pretrained=chosen_agents,
    headline=("accuracy", "order", "order_null", "top1", "top1_null"),
)
