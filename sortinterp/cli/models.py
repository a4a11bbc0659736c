"""The commands that work on single models."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from sortinterp import checks
from sortinterp.cli import options, typed
from sortinterp.files import writable_file


@options.with_settings
def train(
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Where to save.  [default: named by settings]")
    ] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="MODEL", help="Go on training this agent.")] = None,
    kind: options.Kind = "agent",
    engine: options.Engine = None,
    device: options.Device = None,
    progress: options.Progress = None,
    others: options.Others = None,
    **settings: Any,
) -> None:
    """Train one model, save it and print its scores."""
    from sortinterp.cli.training import continued_training, new_training
    from sortinterp.probes.evaluation import evaluate as scores

    texts = options.typed_settings(settings, others)
    given = {
        name: (typed.values if name == "snapshots" else typed.one_value)(name, text) for name, text in texts.items()
    }
    if start is None:
        name, run = new_training(kind, given, engine, device, progress)
    else:
        checks.one_of("with --from, kind", kind, ["agent"])
        name, run = continued_training(start, given, engine, device, progress)
    file = writable_file(name if out is None else out)
    if out is None and file.exists():
        raise FileExistsError(f"{file} exists. To replace it, name it with --out.")
    model = run()
    print(f"Saved {model!r} to {model.save(file)}")
    print(repr(scores(model)))


def evaluate(
    model: options.Model, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Print a model's scores, each beside its null."""
    from sortinterp.probes.evaluation import evaluate as scores
    from sortinterp.workflows.loading import load

    found = scores(load(model))
    fields = {name: typed.json_safe(value) for name, value in found.to_dict().items()}
    print(json.dumps(fields, indent=2) if as_json else repr(found))


def sort(
    model: options.Model,
    sequence: Annotated[list[str], typer.Argument(metavar="SEQUENCE", help="Such as 3,1,2 or 3 1 2 or '[3, 1, 2]'.")],
) -> None:
    """Sort a sequence with a model. For an agent, print each swap."""
    from sortinterp.models.agent import Agent
    from sortinterp.workflows.loading import load

    items, loaded = typed.sequence(" ".join(sequence)), load(model)
    if not isinstance(loaded, Agent):
        print(*loaded(items))
        return
    if words := [item for item in items if isinstance(item, str)]:
        raise ValueError(f"an agent sorts numbers, but got {words[0]!r}. Write a sequence as 3,1,2 or '3 1 2'.")
    episode = loaded.sort(items)
    rows = [" ".join(str(item).removesuffix(".0") for item in state) for state in episode.states]
    for row, action in zip(rows, episode.actions, strict=False):
        print(f"{row}   swap {action} and {action + 1}")
    swaps = f"{len(episode.actions)} swap{'s' * (len(episode.actions) != 1)}"
    print(f"{rows[-1]}   " + (f"sorted in {swaps}" if episode.sorted else f"not sorted: in a loop after {swaps}"))


def explore(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Agents: files or pretrained names.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The page to write.")] = "explorer.html",
) -> None:
    """Write an offline page to run agents and edit their attention."""
    from sortinterp import views
    from sortinterp.workflows.loading import load

    stems = [Path(model).name.removesuffix(".safetensors") for model in models]
    names = stems if len(set(stems)) == len(stems) else models
    print(f"Wrote {views.explorer(dict(zip(names, map(load, models), strict=True))).save(out)}")


def pretrained() -> None:
    """List the models that ship with sortinterp."""
    from sortinterp.workflows.catalogue import pretrained as catalogue

    table = catalogue()
    for name, description in zip(table.name, table.description, strict=True):
        print(f"{name:<{table.name.str.len().max()}}  {description}")
