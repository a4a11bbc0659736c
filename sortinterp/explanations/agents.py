"""Explaining an agent: fit descriptions to its choices, run each on held-out inputs, and say which fits."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import bdtrc

from sortinterp.explanations import fitting, rules
from sortinterp.explanations.explanation import Explanation, percent, run_source
from sortinterp.explanations.rules import VOTES, Description
from sortinterp.models.agent import Agent
from sortinterp.models.folding import fold, softmax
from sortinterp.probes.agents.votes import votes_obstacle
from sortinterp.progress import progress_bar
from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.swap import SwapTask

_DRAWS = 15_000
_DRAWN_SCORES = 2**19  # inputs times actions
_MOST_HELD_OUT = 2000
_FITTED_RUNGS = 4
_CHANCE = 0.05  # a finding that luck would give more often than this is left out, or said to be weak


class Sample(NamedTuple):
    """Inputs, what the agent sees of them, its logits, and which moves are correct."""

    states: Int[np.ndarray, "batch length"]
    seen: Int[np.ndarray, "batch length"]
    logits: Float[np.ndarray, "batch action"]
    correct: Bool[np.ndarray, "batch action"]

    @property
    def choices(self) -> Int[np.ndarray, " batch"]:
        return self.logits.argmax(axis=1)

    def is_correct(self, actions: Int[np.ndarray, " batch"]) -> Bool[np.ndarray, " batch"]:
        return self.correct[np.arange(len(actions)), actions]


def explain_agent(agent: Agent, *, agreement: float, seed: int, progress: bool | None) -> Explanation:
    """The ladder of descriptions of an agent on any `SwapTask`, from its choices, and its votes if it has them."""
    task = agent.swap_task
    fitted_on, held_out = _split(agent, np.random.default_rng(seed))
    named = rules.named_rules(task) if rules.can_name_correct_moves(task) else []
    exact = [] if votes_obstacle(agent) else [rules.exact_votes(task, fold(agent))]
    descriptions, actions = {}, {}
    with progress_bar(len(named) + _FITTED_RUNGS + len(exact), "explaining", "rule", progress, leave=False) as bar:
        for rung in (named, _fitted(task, fitted_on), exact):
            for each in rung:
                descriptions[each.name], actions[each.name] = each, np.array(run_source(each.source, held_out.seen))
                bar.update()
    ladder = _ladder(descriptions, actions, held_out)

    accuracy, null = held_out.is_correct(held_out.choices).mean(), held_out.correct.mean()
    # An untrained agent often repeats one move for each last item. That is easy to fit, and is no way of sorting.
    sorts = accuracy >= (null + _attainable_accuracy(task, held_out)) / 2
    short = ladder[ladder.name != VOTES]
    fitting_names = list(short.name[short.agreement >= agreement]) if sorts else []
    nearest = fitting_names[0] if fitting_names else str(short.name.iloc[int(short.agreement.argmax())])
    failures = _failures(agent, held_out, actions[nearest])

    row, words = ladder[ladder.name == nearest].iloc[0], descriptions[nearest].words
    share = percent(float(row.agreement))
    measured = (
        f"The description {nearest!r} ({row.numbers:,.0f} fitted numbers) makes the agent's move on {share} of "
        f"{len(held_out.seen):,} held-out inputs; a random correct move would on {percent(row.agreement_null)}."
    )
    if fitting_names:
        headline, sentences = f"{words.capitalize()} ({share} agreement)", [f"{words.capitalize()}.", measured]
    else:
        cause = f"none agrees on {agreement * 100:g}% of inputs" if sorts else "it has not learnt to sort"
        headline = f"No short description fits; the nearest is {nearest!r} ({share} agreement)"
        sentences = [f"No short description fits this agent: {cause}.", f"The nearest is that {words}.", measured]
    count = len(held_out.seen)
    if fitting_names and _chance_of(round(row.agreement * count), count, row.agreement_null) * len(short) > _CHANCE:
        sentences.append("With so few inputs and so little choice, a random correct move might do as well.")
    sentences += _where_it_fails(agent, held_out, failures)
    sentences.append(f"On these inputs the agent's accuracy is {percent(accuracy)}, and a random move's {null:.0%}.")
    if exact and not fitting_names:
        sentences.append(f"Its votes are exact: {exact[0].words}.")
    if not named:
        sentences.append(f"Rules among the correct moves are tried only up to length {rules.MAX_SEARCHED_LENGTH}.")

    best = fitting_names[0] if fitting_names else VOTES if exact else None
    sources = {name: descriptions[name].source for name in ladder.name}
    return Explanation(tuple(sentences), ladder, best, nearest, held_out.seen, sources, failures, headline, agent)


def _split(agent: Agent, generator: np.random.Generator) -> tuple[Sample, Sample]:
    """Two thirds of the inputs to fit on, and others to measure on. No observation is in both."""
    task = agent.swap_task
    count = int(np.clip(_DRAWN_SCORES // task.n_actions, 3000, _DRAWS))
    is_listed = math.factorial(task.length) <= count and not task.is_noisy
    states = permutations(task.length) if is_listed else task.sample(generator, count)
    seen = task.observe(generator, states)
    logits = agent.policy()(seen)
    if np.isnan(logits).any():
        raise ValueError("the model's output holds NaN. Check its hooks, and the size of its weights.")
    whole = Sample(states, seen, logits, task.correct(states))
    distinct, number = np.unique(seen, axis=0, return_inverse=True)
    is_held_out = generator.permutation(len(distinct))[number.ravel()] < len(distinct) / 3
    parts = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)[:_MOST_HELD_OUT]
    fitted_on, held_out = (Sample(*(column[rows] for column in whole)) for rows in parts)
    return fitted_on, held_out


def _fitted(task: SwapTask, sample: Sample) -> Iterator[Description]:
    """The descriptions that hold numbers. Each linear one starts from the one before."""
    if not len(sample.seen):  # two items have one unsorted order, and it is held out
        return
    data = sample.seen, sample.choices
    if rules.can_name_correct_moves(task):
        yield rules.weighted_rule(task, fitting.fit_weighted(task, *data))
    fit = fitting.fit_local(task, *data)
    yield rules.local(task, fitting.on_item_scale(fit, task.length))
    fit = fitting.fit_linear(fit, *data)
    yield rules.linear(task, fitting.on_item_scale(fit, task.length))
    fit = fitting.fit_linear(fitting.by_last_item(fit), *data)
    yield rules.linear_by_last_item(task, fitting.on_item_scale(fit, task.length))


def _ladder(descriptions: dict[str, Description], actions: dict[str, np.ndarray], sample: Sample) -> pd.DataFrame:
    """Fewest numbers first, and the votes last. Among the named rules, which hold none, the best comes first."""
    null = float((sample.is_correct(sample.choices) / sample.correct.sum(axis=1)).mean())
    rows = [
        (name, each.numbers, (actions[name] == sample.choices).mean(), null, sample.is_correct(actions[name]).mean())
        for name, each in descriptions.items()
    ]
    rows.sort(key=lambda row: (row[0] == VOTES, row[1], -row[2]))
    return pd.DataFrame(rows, columns=["name", "numbers", "agreement", "agreement_null", "accuracy"])


def _attainable_accuracy(task: SwapTask, sample: Sample) -> float:
    """The task's ceiling; where that is unknown, the accuracy of a policy that trusts what it sees."""
    if (ceiling := task.ceiling()) is not None:
        return ceiling
    return float(sample.is_correct(task.correct(fitting.trusted_states(task, sample.seen)).argmax(axis=1)).mean())


def _failures(agent: Agent, sample: Sample, actions: Int[np.ndarray, " batch"]) -> pd.DataFrame:
    rows = np.arange(len(actions))
    table = {
        "sequence": list(map(tuple, sample.seen.tolist())),
        "distance": agent.swap_task.distance(sample.states),
        "action": sample.choices,
        "described_action": actions,
        "correct": sample.is_correct(sample.choices),
        "described_correct": sample.is_correct(actions),
        # A move that ties with others takes the worst of their places.
        "described_rank": (sample.logits >= sample.logits[rows, actions, None]).sum(axis=1),
    }
    if agent.has_network:  # a policy's own scores need not be logits
        chances = softmax(sample.logits / agent.adapter.temperature)
        table |= {"probability": chances.max(axis=1), "described_probability": chances[rows, actions]}
    return pd.DataFrame(table)[actions != sample.choices]


def _where_it_fails(agent: Agent, sample: Sample, failures: pd.DataFrame) -> list[str]:
    if failures.empty:
        return []
    second, names, first = failures[failures.described_rank == 2], agent.task.move_names, failures.iloc[0]
    how = f"They differ on {len(failures):,}, and its move is the agent's second choice on {len(second):,} of those"
    if agent.has_network and len(second):
        how += f" (median probability {second.described_probability.median():.2f}, against"
        how += f" {second.probability.median():.2f} for the first)"
    where = f"For example, on {list(first.sequence)} the agent plays {names[first.action]} and the description"
    by_position = " (these are positions, from 0)" * ("↔" in names[0])
    sentences = [f"{how}.", f"{where} {names[first.described_action]}{by_position}."]
    differs = np.isin(np.arange(len(sample.seen)), failures.index)
    groups = _groups(agent.swap_task, sample)
    chances = {words: _chance_of(differs[rows].sum(), rows.sum(), differs.mean()) for words, rows in groups.items()}
    which = min(chances, key=chances.__getitem__)
    if chances[which] * len(groups) < _CHANCE:  # among so many groups, some always stand out a little
        rows = differs[groups[which]]
        sentences.insert(1, f"They differ more often on inputs that {which}: {rows.sum():,} of {len(rows):,}.")
    return sentences


def _groups(task: SwapTask, sample: Sample) -> dict[str, Bool[np.ndarray, " batch"]]:
    """Kinds of input, by what is said of them."""
    groups = {f"end in the token {token}": sample.seen[:, -1] == token for token in range(task.n_tokens)}
    for words, counts in {
        "need {} move": task.distance(sample.states),
        "have {} correct move": sample.correct.sum(1),
    }.items():
        low, high = np.quantile(counts, [0.25, 0.75], method="nearest").tolist()
        groups[words.format(f"at most {low}") + "s" * (low != 1)] = counts <= low
        groups[words.format(f"at least {high}") + "s" * (high != 1)] = counts >= high
    return groups


def _chance_of(hits: int, trials: int, rate: float) -> float:
    """The chance of so many hits or more."""
    return float(bdtrc(hits - 1, trials, rate))
