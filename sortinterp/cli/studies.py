"""The commands that work on many models."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from sortinterp.cli import options, typed

_LARGE_SWEEP_STEPS = 500_000_000
_CONNECT_SECONDS = 10


@options.with_settings
def sweep(
    folder: Annotated[str | None, typer.Argument(metavar="OUT", help="The folder for models and results.csv.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The same as OUT.")] = None,
    seeds: Annotated[str | None, typer.Option(metavar="N", help="How many seeds, from 0; or 0,1,2; or 10-19.")] = None,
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
    from sortinterp.sweeps.sweep import Resources, plan_grids, sweep_grids

    if len(places := {folder, out} - {None}) != 1:
        raise ValueError("name one folder to write in, as in: sortinterp sweep runs/width --d-model 4,32 --seeds 3")
    grid: dict[str, Any] = {
        name: typed.values(name, text) for name, text in options.typed_settings(settings, others).items()
    }
    if seeds is not None:
        if "seed" in grid:
            raise ValueError("give --seed or --seeds, not both.")
        grid["seed"] = typed.seeds(seeds)
    place = str(places.pop())
    with _cluster(scheduler) as executor:
        resources = Resources(workers, executor, engine, device, progress)  # type: ignore[arg-type]
        _point_to_idle_gpu(plan_grids(kind, [grid], resources), resources)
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
    from sortinterp.workflows.report import report as write_report

    print(f"Report: {write_report(folder, out=out)}")


def reproduce(
    study: Annotated[str, typer.Argument(metavar="NAME", help="width, compiled or extensions.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The folder.  [default: runs/NAME]")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run a small grid, and mark what it cannot test.")] = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    engine: options.Engine = None,
    device: options.Device = None,
    progress: options.Progress = None,
) -> None:
    """Run a study, or finish it, and write its tables and report."""
    from sortinterp.papers.study import study_named
    from sortinterp.studies.claims import readable
    from sortinterp.sweeps.sweep import Resources, plan_grids
    from sortinterp.workflows.reproduce import reproduce as run_study

    declared = study_named(study)
    with _cluster(scheduler) as executor:
        resources = Resources(workers, executor, engine, device, progress)  # type: ignore[arg-type]
        sweeps = declared.sweeps(quick).values()
        _point_to_idle_gpu([run for each in sweeps for run in plan_grids(each.kind, each.grids, resources)], resources)
        done = run_study(study, f"runs/{study}" if out is None else out, quick=quick, **vars(resources))
    _print_means(done.results, declared.headline)
    for row in readable(done.claims).to_dict("records"):
        measured = f" (paper {row['Paper']}, ours {row['Ours']})" if row["Ours"] else ""
        print(f"{row['Verdict']:<16}{row['Claim']}{measured}")
    if (answers := done.tables.get("answers")) is not None:  # a study that asks questions of its own
        for row in answers.drop_duplicates("question").to_dict("records"):
            print(f"{row['answer']:<16}{row['question']}")
    print(f"\nReport: {done.report}")


def _print_means(runs: Any, scores: Sequence[str]) -> None:
    from sortinterp.sweeps.summaries import cell_means

    if scores and len(means := cell_means(runs, scores)):
        print(means.to_string(index=False, formatters=dict.fromkeys(scores, "{:.4f}".format)), end="\n\n")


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


def _point_to_idle_gpu(planned: Sequence[Any], resources: Any) -> None:
    on_this_cpu = resources.device is None and resources.executor is None and resources.engine != "kernel"
    if on_this_cpu and sum(each.run.steps for each in planned) >= _LARGE_SWEEP_STEPS and _has_gpu():
        print("This machine has a GPU that the sweep leaves idle. To train there, add --device cuda.", file=sys.stderr)


def _has_gpu() -> bool:
    """Asks the driver, since importing torch to find out would take seconds."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (tool := shutil.which("nvidia-smi")):
        return False
    try:
        return subprocess.run([tool, "-L"], capture_output=True, timeout=5, check=False).stdout.startswith(b"GPU")
    except (OSError, subprocess.TimeoutExpired):
        return False
