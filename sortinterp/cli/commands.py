"""The commands. What is slow to import is imported where it is used, so that `--help` is quick."""

import contextlib
import dataclasses
import json
import math
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import sortinterp as si
from sortinterp import checks
from sortinterp.cli import options, typed
from sortinterp.files import writable_file
from sortinterp.models.storage import SUFFIX
from sortinterp.training.ppo.settings import PPOSettings

_LARGE_SWEEP_STEPS = 500_000_000
_CONNECT_SECONDS = 10
_SHOWN_ERRORS = 12
_WIDEST_PROSE = 100
_TASK_SETTINGS = ("moves", "noise", "hidden")

NamedTraining = tuple[str, Callable[[], Any]]
"""A file's default name, which is checked before any work, and the call that trains the model."""


@options.with_settings
def train(
    out: options.Out = None,
    start: Annotated[str | None, typer.Option("--from", metavar="MODEL", help="Go on training this agent.")] = None,
    kind: options.Kind = "agent",
    engine: options.Engine = None,
    device: options.Device = None,
    progress: options.Progress = None,
    others: options.Others = None,
    **settings: Any,
) -> None:
    """Train one model, save it and print its scores."""
    given = {name: typed.one_value(name, text) for name, text in options.typed_settings(settings, others).items()}
    if start is None:
        name, run = _new_training(kind, given, engine, device, progress)
    else:
        checks.one_of("with --from, kind", kind, ["agent"])
        name, run = _continued_training(start, given, engine, device, progress)
    file = _output_file(out, name)
    model = run()
    print(f"Saved {model!r} to {model.save(file)}", flush=True)
    print(repr(si.evaluate(model)))


def _output_file(out: str | None, default: str) -> Path:
    """Where a command will write, checked before any work. Only a file that the user names may be replaced."""
    file = writable_file(default if out is None else out)
    if out is None and file.exists():
        raise FileExistsError(f"{file} exists. To replace it, name it with --out.")
    return file


def _stem(model: str) -> str:
    return Path(model).name.removesuffix(SUFFIX)


def _new_training(
    kind: str, settings: dict[str, Any], engine: str | None, device: str | None, progress: bool | None
) -> NamedTraining:
    from sortinterp.sweeps.grid import plan_grid
    from sortinterp.sweeps.kinds import run_kind

    (planned,) = plan_grid(run_kind(kind), settings, engine, device)
    run, file = planned.run, f"{kind}-{planned.name}{SUFFIX}"
    shared = {"task": run.task, "seed": run.seed, "snapshots": run.snapshots, "device": run.device}
    shared |= vars(run.settings) | {"progress": progress}
    if kind == "sorter":
        return file, lambda: si.train_sorter(run.architecture, run.steps, **shared)
    return file, lambda: si.train_agent(run.architecture, run.steps, engine=run.engine, **shared)


def _continued_training(
    source: str, settings: dict[str, Any], engine: str | None, device: str | None, progress: bool | None
) -> NamedTraining:
    agent = si.load(source)
    if not isinstance(agent, si.Agent):
        raise ValueError(f"--from takes an agent, but {source} holds a {agent.kind} model.")
    task = _changed_task(agent, {name: settings.pop(name) for name in _TASK_SETTINGS if name in settings})
    if fixed := [name for name in settings if name not in ("steps", "seed", "snapshots", *PPOSettings.names())]:
        raise ValueError(f"an agent that goes on training keeps its shape. Leave out {', '.join(fixed)}.")
    if "steps" not in settings:
        raise ValueError(f"--from needs --steps, the total to reach. This agent has had {agent.training.steps:,}.")
    name = f"{_stem(source)}-to-{checks.step_count('steps', settings['steps'])}{SUFFIX}"
    return name, lambda: si.train_agent(agent, task=task, engine=engine, device=device, progress=progress, **settings)


def _changed_task(model: Any, changes: dict[str, Any]) -> Any:
    """An agent's task with these of its fields changed, or None if there are none."""
    if changes and not isinstance(model, si.Agent):
        raise ValueError(f"--{next(iter(changes))} is for agents, and this is a {model.kind} model. Leave it out.")
    return dataclasses.replace(model.swap_task, **changes) if changes else None


def evaluate(
    model: options.Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    noise: Annotated[float | None, typer.Option(metavar="CHANCE", help="Score an agent under this noise.")] = None,
    hidden: Annotated[float | None, typer.Option(metavar="CHANCE", help="Hide its items with this chance.")] = None,
    lengths: Annotated[list[str] | None, typer.Option(metavar="N", help="Score a sorter at each, as 10,50.")] = None,
    samples: Annotated[int | None, typer.Option(metavar="N", help="Inputs to draw for a sequence model.")] = None,
) -> None:
    """Print a model's scores, each beside its baseline."""
    loaded, given = si.load(model), {"noise": noise, "hidden": hidden}
    task = _changed_task(loaded, {name: chance for name, chance in given.items() if chance is not None})
    chosen = typed.values("length", " ".join(lengths)) if lengths else None
    found = si.evaluate(
        loaded.on(task) if task and isinstance(loaded, si.Agent) else loaded, samples=samples, lengths=chosen
    )
    print(json.dumps(_json_scores(found), indent=2) if as_json else repr(found))


def _json_scores(scores: Any) -> dict[str, Any]:
    fields = {name: value if value == value else None for name, value in scores.to_dict().items()}  # JSON lacks NaN
    by_length = {length: _json_scores(each) for length, each in getattr(scores, "lengths", {}).items()}
    return fields | {"lengths": by_length} if by_length else fields


def certify(
    model: options.Model,
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="enumeration, search, solver or bounds.  [default: by size]")
    ] = None,
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="When to give up; inf for never.")] = 600,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Threads.  [default: one a core]")] = None,
    progress: options.Progress = None,
) -> None:
    """Prove that a model is right on every input, or find one on which it is wrong."""
    print(si.certify(si.load(model), method=method, time_limit=time_limit, workers=workers, progress=progress))


def failures(
    model: options.Model,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Also write its figure, as a page or image.")] = None,
    samples: Annotated[int | None, typer.Option(metavar="N", help="Inputs to draw for a sequence model.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides those inputs.")] = 0,
) -> None:
    """Print inputs on which a model errs, and what they have in common."""
    from sortinterp.probes.agents.failures import Failures

    file = None if out is None else writable_file(out)
    loaded: Any = si.load(model)
    found = si.failures(loaded, samples=samples, seed=seed)
    print(found)
    if isinstance(found, Failures):
        errors = found.errors.head(_SHOWN_ERRORS)
        moves = [_move(loaded.swap_task, *each) for each in zip(errors.action, errors.sequence, strict=True)]
        table = errors.filter(["sequence", "observation"]).rename(columns={"observation": "seen"}).assign(move=moves)
    else:
        table = found.examples.drop(columns="condition")
    if len(table):
        print(table.head(_SHOWN_ERRORS).to_string(index=False))
    if file is not None:
        print(f"Wrote {si.show(found).save(file)}" if len(table) else "With no error, there is no figure to write.")


def sort(
    model: options.Model,
    sequence: Annotated[list[str], typer.Argument(metavar="SEQUENCE", help="Such as 3,1,2 or 3 1 2 or '[3, 1, 2]'.")],
    seed: Annotated[int, typer.Option(metavar="N", help="Draws what an agent on a noisy task sees.")] = 0,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="One of a sorter's several targets.")] = None,
) -> None:
    """Sort a sequence with a model. For an agent, print each move."""
    items, loaded = typed.sequence(" ".join(sequence)), si.load(model)
    if target is not None:
        if not isinstance(loaded, si.Sorter):
            raise ValueError(f"--target is for sorters, and {model} holds none. Leave it out.")
        loaded = loaded.for_target(target)
    if not isinstance(loaded, si.Agent):
        print(*answer if isinstance(answer := loaded(items), list) else [answer])
        return
    if words := [item for item in items if isinstance(item, str)]:
        raise ValueError(f"an agent sorts numbers, but got {words[0]!r}. Write a sequence as 3,1,2 or '3 1 2'.")
    print(*_episode_lines(loaded.swap_task, loaded.sort(items, seed=seed)), sep="\n")


def _move(task: Any, action: int, items: Sequence[Any]) -> str:
    """What a move does to `items`, as the views say it. Items may look like positions, so a swap names both."""
    from sortinterp.views.core.arguments import move_words

    words = move_words(task, action, _labels(items)).lower()
    return words if task.swaps is None else "{} (positions {} and {})".format(words, *task.swaps[action])


def _labels(items: Sequence[Any]) -> list[str]:
    return [str(item).removesuffix(".0") for item in items]


def _episode_lines(task: Any, episode: Any) -> Iterator[str]:
    """Each state with the move made from it and, on a noisy task, the items that the agent saw."""
    labels = [*sorted(episode.states[0]), "?"]  # by token: the ranks, and then the blank

    def row(items: Sequence[Any]) -> str:
        return " ".join(_labels(items))

    for index, action in enumerate(episode.actions):
        columns = [row(episode.states[index])]
        if task.is_noisy:
            columns.append(f"sees {row([labels[token] for token in episode.observations[index]])}")
        yield "   ".join([*columns, _move(task, action, episode.states[index])])
    failure = "not sorted after" if task.is_noisy else "not sorted: in a loop after"
    outcome = "sorted in" if episode.sorted else failure
    noun = "move" if task.swaps is None else "swap"
    count = len(episode.actions)
    yield f"{row(episode.states[-1])}   {outcome} {count:,} {noun if count == 1 else noun + 's'}"


def explore(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Agents: files or pretrained names.")],
    out: options.Out = None,
) -> None:
    """Write an offline page to run agents and edit their attention."""
    stems = [_stem(model) for model in models]
    file = _output_file(out, f"{stems[0]}-explorer.html")
    names = stems if len(set(stems)) == len(stems) else models
    agents = dict(zip(names, map(si.load, models), strict=True))
    if sorters := [name for name, each in agents.items() if each.kind == "sorter"]:
        raise ValueError(f"the explorer runs agents, and {sorters[0]} is a sorter. Try sortinterp explain on it.")
    print(f"Wrote {si.views.explorer(agents).save(file)}")


def explain(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An agent or a sorter: a file or a pretrained name.")],
    out: options.Out = None,
    agreement: Annotated[float, typer.Option(metavar="SHARE", help="How often a description must agree.")] = 0.9,
    progress: options.Progress = None,
) -> None:
    """Say what program a model runs, and write that as an offline page."""
    from sortinterp.views.core.view import page_path

    file = page_path(_output_file(out, f"{_stem(model)}-explanation.html"))
    found = si.explain(si.load(model), agreement=agreement, progress=progress)
    print(found)
    title = f"What {_stem(model)} does"
    print(f"Wrote {si.views.explanation(found, title).save(file)}")


def pretrained() -> None:
    """List the models that ship with sortinterp."""
    table = si.pretrained()
    for name, description in zip(table.name, table.description, strict=True):
        print(f"{name:<{table.name.str.len().max()}}  {description}")


@options.with_settings
def sweep(
    folder: Annotated[str | None, typer.Argument(metavar="OUT", help="The folder for models and results.csv.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The same as OUT.")] = None,
    seeds: Annotated[
        list[str] | None, typer.Option(metavar="N", help="How many seeds, from 0; or 0,1,2; or 10-19.")
    ] = None,
    kind: options.Kind = "agent",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    engine: options.Engine = None,
    device: options.Device = None,
    progress: options.Progress = None,
    others: options.Others = None,
    **settings: Any,
) -> None:
    """Train a grid of models into a folder, or finish it.

    A list, such as --d-model 4,16,64, makes any setting an axis of the grid.
    """
    from sortinterp.sweeps.kinds import run_kind
    from sortinterp.sweeps.sweep import Resources, sweep_grids

    if len(places := {folder, out} - {None}) != 1:
        raise ValueError("name one folder to write in, as in: sortinterp sweep runs/width --d-model 4,32 --seeds 3")
    grid: dict[str, Any] = {
        name: typed.values(name, text) for name, text in options.typed_settings(settings, others).items()
    }
    if seeds:
        if "seed" in grid:
            raise ValueError("give --seed or --seeds, not both.")
        grid["seed"] = typed.seeds(seeds)
    place = str(places.pop())
    with _cluster(scheduler) as executor:
        resources = Resources(workers, executor, engine, device, progress)
        _point_to_idle_gpu([(kind, [grid])], resources)
        runs = sweep_grids(place, kind, [grid], resources)
    _print_means(runs, run_kind(kind).headline)
    print(f"Runs: {Path(place, 'results.csv')}\nFor figures: sortinterp report {shlex.quote(place)}")
    if runs.error.notna().any():
        raise typer.Exit(1)


def report(
    folder: Annotated[str, typer.Argument(metavar="OUT", help="The folder of a sweep or of a study.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="The page.  [default: OUT/report.html]")] = None,
) -> None:
    """Write an offline HTML report on a sweep."""
    print(f"Report: {si.report(folder, out=out)}")


def reproduce(
    study: Annotated[str, typer.Argument(metavar="NAME", help="width, compiled, extensions or mechanisms.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The folder.  [default: runs/NAME]")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run a small grid, and mark what it cannot test.")] = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    engine: options.Engine = None,
    device: options.Device = None,
    progress: options.Progress = None,
) -> None:
    """Run a study, or finish it, and write its tables and report."""
    from sortinterp.papers import study_named
    from sortinterp.sweeps.sweep import Resources

    declared = study_named(study)
    with _cluster(scheduler) as executor:
        resources = Resources(workers, executor, engine, device, progress)
        _point_to_idle_gpu([(each.kind, each.grids) for each in declared.sweeps(quick).values()], resources)
        done = si.reproduce(study, f"runs/{study}" if out is None else out, quick=quick, **vars(resources))
    _print_means(done.results, declared.headline)
    _print_verdicts(done)
    print(textwrap.fill(done.finding, min(shutil.get_terminal_size().columns, _WIDEST_PROSE)))
    print(f"\nReport: {done.report}")


def _print_verdicts(done: Any) -> None:
    """Print each claim or question that the run could judge, and only count the others."""
    from sortinterp.studies.claims import NOT_TESTED, readable

    lines = [
        (row["Verdict"], f"{row['Claim']} (paper {row['Paper']}, ours {row['Ours']})")
        for row in readable(done.claims).to_dict("records")
    ]
    if (answers := done.tables.get("answers")) is not None:  # a study that asks questions of its own
        lines += answers.drop_duplicates("question")[["answer", "question"]].itertuples(index=False)
    judged = [f"{verdict:<16}{words}" for verdict, words in lines if verdict != NOT_TESTED]
    if untested := len(lines) - len(judged):
        judged.append(f"This run cannot test {untested} of the {len(lines)} claims and questions. See the report.")
    print(*judged, sep="\n", end="\n\n")


def _print_means(runs: Any, scores: Sequence[str]) -> None:
    """Print the mean of each score in each cell of the grid, with any baseline in brackets after it."""
    from sortinterp.sweeps.summaries import cell_means, telling_scores

    if not (scores := telling_scores(runs, scores)):
        return
    means = cell_means(runs, scores)
    for name in scores:
        means[name] = ["-" if math.isnan(mean) else f"{mean:.4f}" for mean in means[name]]
    for null in [name for name in scores if name.endswith("_null") and name.removesuffix("_null") in scores]:
        name = null.removesuffix("_null")
        means[name] += ["" if text == "-" else f" ({text})" for text in means.pop(null)]
        means = means.rename(columns={name: f"{name} (baseline)"})
    print(means.to_string(index=False), end="\n\n")


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[Any]:
    """A client of the Dask scheduler at `address`, if there is one."""
    if address is None:
        yield None
        return
    if not address.strip():
        raise ValueError("--scheduler needs an address, such as tcp://127.0.0.1:8786.")
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError("--scheduler needs Dask: pip install 'sortinterp[cluster]'") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"no Dask scheduler answers at {address} ({error}). Check the address.") from error
    with client:
        if not client.nthreads():
            print("The scheduler has no workers yet. Training starts when one joins.", file=sys.stderr)
        yield client


def _point_to_idle_gpu(sweeps: Sequence[tuple[str, Any]], resources: Any) -> None:
    from sortinterp.sweeps.sweep import plan_grids

    on_this_cpu = resources.device is None and resources.executor is None and resources.engine != "kernel"
    steps = (each.run.steps for kind, grids in sweeps for each in plan_grids(kind, grids, resources))
    if on_this_cpu and _has_gpu() and sum(steps) >= _LARGE_SWEEP_STEPS:
        print("This machine has a GPU that the sweep leaves idle. To train there, add --device cuda.", file=sys.stderr)


def _has_gpu() -> bool:
    """Looks for the driver's tool, since importing torch to find out would take seconds."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and shutil.which("nvidia-smi") is not None
