"""The decompiler's findings as an `Explanation`: sentences, tables, source and the RASP program."""

from __future__ import annotations

import itertools

import numpy as np
import pandas as pd
from jaxtyping import Bool

from sortinterp.explanations.decompiler.evaluation import Evaluation
from sortinterp.explanations.decompiler.evidence import Interchange, LineEvidence
from sortinterp.explanations.decompiler.examples import Examples
from sortinterp.explanations.decompiler.heads import heads_table
from sortinterp.explanations.decompiler.passes import Findings
from sortinterp.explanations.decompiler.program import Cell, Line, Program
from sortinterp.explanations.decompiler.sample import with_right_answers
from sortinterp.explanations.decompiler.source import source_of
from sortinterp.explanations.decompiler.study import Study
from sortinterp.explanations.decompiler.to_rasp import to_rasp
from sortinterp.explanations.decompiler.words import (
    ALGORITHMS,
    UNNAMED,
    Words,
    algorithm_name,
    listed,
    of_roles,
    role_names,
)
from sortinterp.explanations.explanation import LADDER_COLUMNS, Explanation, Test
from sortinterp.result import counted, percent

_STEP_COLUMNS = ["name", "layer", "heads", "at", "rule", "attention", *LineEvidence._fields, "interchange"]
_NEAR = 0.5  # the share of whole answers from which a program that does not fit is still offered
_SOUND = 0.95  # the share of right outputs, below which the errors of a model are worth a mention
_SPELT_OUT = 4  # lines; a longer program is left to the table


def report(found: Findings) -> Explanation:
    fresh, program, model = found.fresh, found.program, found.fresh.runner.model
    lines = list(found.evidence)
    words = Words(fresh.runner.codes, fresh.sample.roles, [*lines, *found.search.lines])
    name = None if program is None or not found.fits else algorithm_name(program, fresh.sample.output_roles[0])
    ladder, sources, failures = pd.DataFrame(columns=LADDER_COLUMNS), {}, None
    if program is not None and found.agrees is not None:
        ladder = pd.DataFrame([_ladder_row(found, program, found.agrees, name or UNNAMED)], columns=LADDER_COLUMNS)
        if found.fits or (ladder.agreement[0] >= _NEAR and fresh.beats_a_constant(found.agrees)):
            sources[name or UNNAMED] = source_of(program, words, model.adapter, fresh.sample)
            failures = _failures(fresh, program, found.agrees)
    sentences = _of_program(found, program, name, words) if program and name else _of_parts(found, words)
    if not found.is_complete:
        sentences.append("The search stopped at its time limit. Raise time_limit= to let it finish.")
    first, last = fresh.sample.groups[0].batch, fresh.sample.groups[-1].batch
    longest = np.vstack([batch.items for _, batch in fresh.sample.groups if batch.length == last.length])
    return Explanation(
        sentences=tuple(sentences),
        ladder=ladder,
        best=name,
        nearest=next(iter(sources), None),
        inputs=np.array(model.adapter.vocab)[longest],
        sources=sources,
        failures=failures,
        headline=_headline(found, name),
        model=model,
        tests=_tests(found, words, name or UNNAMED),
        program=to_rasp(program, words, fresh.evaluation, model.adapter.task) if program and name else None,
        steps=pd.DataFrame([_step(found, line, words) for line in lines], columns=_STEP_COLUMNS),
        heads=heads_table(found.study, found.effects, found.attending, words),
        kept=None if found.stays is None else float(found.stays.mean()),
        method="lines",
        example=Examples(model, words.codes, lines, first.items[:1]),
    )


def _step(found: Findings, line: Line, words: Words) -> tuple[object, ...]:
    assert found.program is not None
    rule = words.rule(line.rule), listed(dict.fromkeys(form.value for form in found.program.forms(line).values()))
    place = line.layer, tuple(line.heads), role_names(line.roles)
    return words.name(line), *place, *rule, *found.evidence[line], found.interchanges.get(line, Interchange()).followed


def _accuracy(fresh: Study, program: Program) -> float:
    """The share of whole answers that the program gets right by itself, whatever the model would have generated."""
    codes = fresh.runner.codes
    sample = with_right_answers(fresh.runner.model, codes, fresh.sample)
    if (answers := sample.answers(codes)) is None:
        return np.nan
    return float(sample.by_input(Evaluation(sample, codes).outputs(program) == answers).mean())


def _ladder_row(found: Findings, program: Program, agrees: Bool[np.ndarray, " output"], name: str) -> dict[str, object]:
    fresh = found.fresh
    commonest = pd.Series(_answers_by_input(fresh, fresh.clean.outputs)).value_counts(normalize=True).iloc[0]
    scored = [each for each in found.interchanges.values() if not np.isnan(each.followed)]
    weakest = min(scored, default=Interchange())
    return {
        "name": name,
        "numbers": sum(readout.size for readout in set(program.readouts.values())),
        "agreement": fresh.sample.by_input(agrees).mean(),
        "agreement_null": commonest,
        "accuracy": _accuracy(fresh, program),
        "interchange": weakest.followed,
        "interchange_null": weakest.null,
        "fits": found.fits,
    }


def _answers_by_input(study: Study, outputs: np.ndarray) -> list[tuple[object, ...]]:
    ends = study.sample.is_output.sum(axis=1).cumsum()
    return [tuple(map(study.runner.codes.output, each.tolist())) for each in np.split(outputs, ends[:-1])]


def _failures(fresh: Study, program: Program, agrees: Bool[np.ndarray, " output"]) -> pd.DataFrame:
    values = np.array(fresh.runner.codes.values, object)
    columns = {
        "sequence": [tuple(row) for _, batch in fresh.sample.groups for row in values[batch.items]],
        "output": _answers_by_input(fresh, fresh.clean.outputs),
        "described_output": _answers_by_input(fresh, fresh.evaluation.outputs(program)),
    }
    return pd.DataFrame(columns)[~fresh.sample.by_input(agrees)]


def _tests(found: Findings, words: Words, name: str) -> pd.DataFrame:
    rows = []
    for line, (followed, null) in found.interchanges.items():
        place = (0, "resid_pre") if line is None else (line.layer, "z")
        holds = "the answer so far" if line is None else words.name(line)
        rows.append(Test(name, *place, None, followed, holds, np.nan, followed > (1 + null) / 2))
    return pd.DataFrame(rows, columns=Test._fields)


def _headline(found: Findings, name: str | None) -> str:
    if name is None or found.stays is None:
        return "No program fits"
    what = ALGORITHMS.get(name, f"it runs a program of {counted(len(found.lines), 'line')}")
    return f"{what.capitalize()} ({percent(found.stays.mean())} of outputs stay the same)"


def _of_program(found: Findings, program: Program, name: str, words: Words) -> list[str]:
    assert found.stays is not None
    assert found.agrees is not None
    size, n_inputs = counted(len(program.lines), "line"), len(found.fresh.sample.ids)
    known = f"This model runs {name!r}: {ALGORITHMS.get(name)}."
    sentences = [known if name in ALGORITHMS else f"This model runs a program with {size} of attention."]
    if len(program.lines) <= _SPELT_OUT:
        sentences += [words.line(line, even=program.averages(line)) for line in program.lines]
    for readout in dict.fromkeys(program.readouts.values()):
        roles = [role for role, each in program.readouts.items() if each == readout]
        where = "The" if len(roles) == len(program.readouts) else f"At {of_roles(roles)}, the"
        sentences.append(f"{where} output is {words.readout(readout)}.")
    if others := [repr(words.name(line)) for line in found.lines if line not in program.lines]:
        sentences.append(f"The model also uses {listed(others)} (see `steps`), which the program does not read.")
    if backed_up := [repr(words.name(line)) for line in program.lines if found.evidence[line].is_backed_up]:
        sentences.append(
            f"The program is enough, but it is not all that the model does: with the other heads left in, most outputs "
            f"stay the same without the keys of {listed(backed_up)}."
        )
    sentences.append(
        f"{_with_rules_imposed(found.stays.mean())} The program itself gives {percent(found.agrees.mean())} of the "
        f"model's outputs, on {n_inputs:,} held-out inputs."
    )
    return sentences + _of_other_answers(found)


def _with_rules_imposed(stays: float) -> str:
    return (
        f"With heads forced to follow the rules found, and others ablated, {percent(stays)} of outputs stay the same."
    )


def _of_other_answers(found: Findings) -> list[str]:
    if np.isnan(followed := found.interchanges.get(None, Interchange()).followed):
        return []
    return [f"If its last output is replaced by another item, it follows the program {percent(followed)} of the time."]


def _heads_at_roles(cells: list[Cell], found: Findings) -> list[str]:
    """Each head as layer.head; with its roles, if it follows a rule at others."""
    with_rule, names = {cell[:2] for cell in found.search.followed if cell not in cells}, []
    for (layer, head), own in itertools.groupby(sorted(cells), lambda cell: cell[:2]):
        roles = f" (from {of_roles(role for *_, role in own)})" if (layer, head) in with_rule else ""
        names.append(f"{layer}.{head}{roles}")
    return names


def _of_parts(found: Findings, words: Words) -> list[str]:
    """Why there is no program, and what was found all the same."""
    if not found.is_trained:
        return ["No program fits this model: many of its outputs are wrong and it is unsure of them, as if untrained."]
    sentences, program, doubtful = ["No program fits this model."], found.program, found.doubtful_lines
    lines = [line for line in found.evidence if line not in doubtful]
    without_rule = [*found.search.unexplained, *(cell for line in doubtful for cell in line.cells)]
    if program is not None and len(lines) <= _SPELT_OUT:
        sentences += [words.line(line, even=program.averages(line)) for line in lines]
    if heads := _heads_at_roles(without_rule, found):
        sentences.append(f"The output depends on heads for which no rule held (layer.head): {listed(heads)}.")
    if program is not None and found.stays is not None and found.agrees is not None:
        sentences.append(f"The search found {counted(len(found.lines), 'rule')} for where heads attend.")
        sentences.append(_with_rules_imposed(found.stays.mean()))
        if found.fresh.beats_a_constant(found.agrees):
            readout = words.readout(program.readouts[found.fresh.sample.output_roles[0]])
            sentences.append(
                f"The nearest program gives {percent(found.agrees.mean())} of outputs. Its output is {readout}."
            )
    answers = found.fresh.sample.answers(words.codes)
    if answers is not None and (right := (answers == found.fresh.clean.outputs).mean()) < _SOUND:
        sentences.append(f"Only {percent(right)} of the model's outputs are right, and errors seldom follow a rule.")
    return sentences + _of_other_answers(found)
