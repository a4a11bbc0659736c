"""What each head does: where it attends, whether it copies or suppresses, and which outputs need it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from sortinterp.explanations.decompiler.candidates import Candidate
from sortinterp.explanations.decompiler.program import Form, Head
from sortinterp.explanations.decompiler.study import Study
from sortinterp.explanations.decompiler.words import Words, in_ranges, listed
from sortinterp.rasp.values import Value

_LEAST_EFFECT = 0.01  # the share of outputs that ablation changes, for a head to serve any value
_LEAST_OUTPUTS = 10  # of a value, for it to be judged
_CLEAR_SIGN = 0.8
_CLEAR_OVERLAP, _CLOSE_OVERLAP = 0.7, 0.9
_MOST_SPELT = 6  # query positions
_MOST_RANGES = 5
COLUMNS = ["layer", "head", "job", "attends", "overlap", "has_rule", "copying", "values", "ablated"]


class Effect(NamedTuple):
    """What ablating one head shows.

    Attributes:
        stays: Which outputs do not change.
        copying: From -1 to 1, how steadily it raises the logits of the values that it attends to; NaN if the outputs
            are not values.
        values: The outputs that change at least half as often as those that change most.
    """

    stays: Bool[np.ndarray, " output"]
    copying: float
    values: tuple[Value, ...]


def effect_of(study: Study, head: Head) -> Effect:
    run = study.runner.run(study.sample, study.ablations(study.runner.cells(study.sample, [head])))
    stays = run.outputs == study.clean.outputs
    return Effect(stays, _copying(study, head, study.clean.logits - run.logits), _served(study, stays))


def _copying(study: Study, head: Head, raised: Float[np.ndarray, "output column"]) -> float:
    codes, sample = study.runner.codes, study.sample
    if codes.of_outputs is None or not set(codes.values) <= set(study.runner.model.adapter.output_values or ()):
        return np.nan
    is_value = np.isin(codes.of_outputs, codes.of_values)
    tokens = (sample.token[:, :, None] == codes.of_outputs[is_value]).astype(np.float32)
    attended = (study.clean.heads[head].pattern @ tokens)[sample.is_output]
    # Ablation leaves the head's mean, so attention too is measured from its mean.
    attended -= attended.mean(axis=0)
    products = ((attended - attended.mean(axis=1, keepdims=True)) * raised[:, is_value]).sum(axis=1)
    return float(products.sum() / (np.abs(products).sum() + 1e-6 * len(products)))


def _served(study: Study, stays: Bool[np.ndarray, " output"]) -> tuple[Value, ...]:
    codes = study.runner.codes
    if codes.of_outputs is None or stays.mean() > 1 - _LEAST_EFFECT:
        return ()
    members = {code: study.clean.outputs == code for code in codes.of_outputs.tolist()}
    rates = {code: 1 - stays[each].mean() for code, each in members.items() if each.sum() >= _LEAST_OUTPUTS}
    return tuple(codes.output(code) for code, rate in rates.items() if rate >= max(rates.values()) / 2)


class Attending(NamedTuple):
    """The rule that is nearest to a head's attention at one role, and the form in which it passed, if it did."""

    role: int
    candidate: Candidate
    form: Form | None


def heads_table(
    study: Study, effects: dict[Head, Effect], rules: dict[Head, list[Attending]], words: Words
) -> pd.DataFrame:
    rows, needed = [], defaultdict[int, list[int]](list)
    for (layer, number), effect in effects.items():
        needed[layer] += [number] if effect.values else []
    for head, effect in effects.items():
        attending = rules.get(head, [])
        attends = _attends(study, head, attending, words)
        job = "; ".join(filter(None, [attends, *_acts(study, effect, shares_layer=len(needed[head[0]]) > 1)]))
        overlap = attending[0].candidate.overlap if attending else np.nan
        has_rule = bool(attending) and all(each.form is not None for each in attending)
        rows.append((*head, job, attends, overlap, has_rule, effect.copying, effect.values, effect.stays.mean()))
    return pd.DataFrame(rows, columns=COLUMNS)


def _attends(study: Study, head: Head, attending: list[Attending], words: Words) -> str:
    by_keys: dict[str, list[int]] = {}
    for role, candidate, form in sorted(attending, key=lambda each: each.role):
        keys = f"to {words.rule(candidate.rule)}"
        if form is Form.WEIGHTED:
            keys += ", with a fixed weight for each value"
        elif form is None:
            if candidate.overlap < _CLOSE_OVERLAP and (pattern := _by_position(study, head, role)):
                keys = pattern
            else:
                keys = f"mostly {keys}" if candidate.overlap >= _CLEAR_OVERLAP else "by no simple rule"
        by_keys.setdefault(keys, []).append(role)
    return "; ".join(f"{words.from_roles(roles)}attends {keys}" for keys, roles in by_keys.items())


def _by_position(study: Study, head: Head, role: int) -> str:
    """Where a head attends, if that hardly depends on the items; else nothing."""
    at, pattern = study.queries((*head, role)), study.clean.heads[head].pattern
    columns = np.nonzero(at.any(axis=0))[0]
    means = {column: pattern[at[:, column], column].mean(axis=0) for column in columns}
    overlap = sum(np.sqrt(pattern[at[:, column], column] * mean).sum() for column, mean in means.items()) / at.sum()
    if overlap < (1 + _CLOSE_OVERLAP) / 2:
        return ""
    position = study.sample.position
    pairs = [f"from {position[column]} to {position[mean.argmax()]}" for column, mean in means.items()]
    return "by position alone" + (f", most {listed(pairs)}" if len(pairs) <= _MOST_SPELT else "")


def _acts(study: Study, effect: Effect, *, shares_layer: bool) -> list[str]:
    if effect.stays.mean() > 1 - _LEAST_EFFECT:
        return ["ablating it alone changes hardly any output"]
    acts = []
    if abs(effect.copying) >= _CLEAR_SIGN:
        acts.append(f"{'copies' if effect.copying > 0 else 'suppresses'} what it attends to")
    codes = study.runner.codes
    seen, counts = np.unique(study.clean.outputs, return_counts=True)
    judged = [codes.output(code) for code in seen[counts >= _LEAST_OUTPUTS].tolist()]
    if shares_layer and effect.values and len(effect.values) < len(judged):
        ranges = in_ranges(effect.values, judged)
        is_short = ranges.count(",") < _MOST_RANGES
        acts.append(f"matters most for the outputs {ranges}" if is_short else "matters most for some outputs")
    return acts
