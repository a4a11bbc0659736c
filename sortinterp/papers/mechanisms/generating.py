"""The mechanisms study's sorters that generate their answer: their programs, and what the gaps in training do."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from jaxtyping import Int

import sortinterp as si
from sortinterp.explanations.explanation import Explanation
from sortinterp.models.calling import logits_function
from sortinterp.papers.mechanisms import design
from sortinterp.papers.workspace import Row

NO_PROGRAM = "none"
_DECOMPILED = ["program", "has_program", "successor", "kept"]
PROGRAM_COLUMNS = [*_DECOMPILED, "next", "next_null"]
GAP_COLUMNS = ["cell", "seed", "mean_gap", "sequence_accuracy", *_DECOMPILED]
GAP_COLUMNS += [name + null for name in ("splits", "suppresses", "least_copying", "wide") for null in ("", "_null")]
GAP_COLUMNS += ["condition", "condition_errors", "errors", "wide_errors", "seen_errors", "clustered_errors", "proved"]
_SHOWN_ANOTHER = 2000
_SCORED = 20_000


def decompiled(found: Explanation) -> Row:
    """The name of the program that the decompiler found. A fit in a subspace is no program."""
    name = NO_PROGRAM if found.program is None else found.best
    return {"program": name, "has_program": name != NO_PROGRAM, "successor": name == "successor", "kept": found.kept}


def next_output(sorter: si.Sorter) -> Row:
    """How often a sorter that is shown another second output gives the least item above that next.

    The inputs have no repeats, and those are left out on which that item is the right third output anyway. The baseline
    is the same sorter given another input's items, which is what it scores from the shown output alone.
    """
    task, generator = sorter.task, np.random.default_rng(0)
    inputs = np.asarray(dataclasses.replace(task, unique=True).sample(generator, _SHOWN_ANOTHER))
    shown = generator.integers(task.vocab, size=len(inputs))
    expected = np.where(inputs > shown[:, None], inputs, task.vocab).min(axis=1)
    is_scored = (expected < task.vocab) & (expected != np.sort(inputs)[:, 2])

    def share_followed(given: Int[np.ndarray, "count length"]) -> float:
        tokens = np.asarray(task.tokens(given))[:, : 2 - task.length]  # up to the second output
        tokens[:, -1] = shown
        return (logits_function(sorter.model)(tokens)[:, -1].argmax(axis=1) == expected)[is_scored].mean()

    return {"next": share_followed(inputs), "next_null": share_followed(np.roll(inputs, 1, axis=0))}


def program(sorter: si.Sorter) -> Row:
    """A sorter's program, and a test of the successor rule that does not rest on the decompiler."""
    return decompiled(si.explain(sorter, progress=False)) | next_output(sorter)


def in_windows(
    generator: np.random.Generator, count: int, length: int, widths: tuple[int, int]
) -> Int[np.ndarray, "count length"]:
    """Distinct items from a random window of the values. Its width is drawn from the least to the most of `widths`."""
    vocab, width = design.GAP_TASK["vocab"], generator.integers(*widths, size=(count, 1), endpoint=True)
    offsets = np.where(np.arange(vocab) < width, generator.random((count, vocab)), np.inf).argsort(axis=1)
    return generator.integers(vocab - width, endpoint=True) + offsets[:, :length]


def sharing(found: Explanation) -> Row:
    """How two heads share the work: whether they split the values, or one suppresses what the other copies."""
    assert found.heads is not None
    least, most = found.heads.copying.min(), found.heads.copying.max()
    fewer, more = sorted(map(set, found.heads["values"]), key=len)
    are_apart = len(fewer & more) < design.MOST_SHARED * len(fewer)
    return {
        "splits": bool(least >= design.CLEAR_COPYING and are_apart),
        "suppresses": bool(least <= -design.CLEAR_COPYING and most >= design.CLEAR_COPYING),
        "least_copying": least,
    }


def _gaps(inputs: Int[np.ndarray, "count length"]) -> Int[np.ndarray, "count gaps"]:
    return np.diff(np.sort(inputs))


def errors(sorter: si.Sorter, uniform: si.SequenceTask) -> Row:
    """A sorter's error rate on uniform inputs, also by their widest gap, and the gaps of its worst condition."""
    found, inputs = si.failures(sorter, task=uniform, samples=_SCORED), np.asarray(uniform.sample(1, 10 * _SCORED))
    widest = _gaps(inputs).max(axis=1)
    is_wide = widest >= design.WIDE_GAP
    row: Row = {"errors": (found.wrong + 0.5) / found.n_inputs}  # half an error more, so that ratios exist
    for name, is_chosen in {"wide_errors": is_wide, "seen_errors": widest <= design.SEEN_GAP}.items():
        row[name] = 1 - si.evaluate(sorter, inputs[is_chosen][:_SCORED]).sequence_accuracy
    if len(found.groups):
        worst = found.groups.iloc[0]
        row |= {"condition": worst.condition, "condition_errors": worst.error_rate}
        row |= {"wide": is_wide[found.meets(inputs)[worst.condition]].mean(), "wide_null": is_wide.mean()}
    return row


def trained_on_gaps(cell: str, seed: int) -> Row:
    """Train a sorter on one kind of gaps. Its heads are read on inputs of that kind, and the rest on all inputs."""
    uniform = si.SequenceTask(**design.GAP_TASK)
    tasks = {
        name: dataclasses.replace(uniform, sampler=functools.partial(in_windows, widths=widths))
        for name, widths in design.WINDOWS.items()
    }
    config = si.sorter_config(task=uniform, **design.GAP_SORTER)
    train = functools.partial(si.train_sorter, config, task=tasks[cell], seed=seed, progress=False)
    sorter = train(**design.GAP_TRAINING)
    found, untrained = (si.explain(each, progress=False) for each in (sorter, train(steps=0)))
    own, clustered = (si.evaluate(sorter, task=tasks[name], samples=_SCORED) for name in (cell, design.SMALL_GAPS))
    proof = si.certify(sorter, method="bounds", time_limit=design.PROOF_SECONDS, workers=1, progress=False)
    return (
        {"cell": cell, "seed": seed, "mean_gap": _gaps(np.asarray(tasks[cell].sample(0, _SCORED))).mean()}
        | {"sequence_accuracy": own.sequence_accuracy, **decompiled(found), **sharing(found)}
        | {f"{name}_null": value for name, value in sharing(untrained).items()}
        | errors(sorter, uniform)
        | {"clustered_errors": 1 - clustered.sequence_accuracy + 0.5 / _SCORED, "proved": proof.proved_share}
    )
