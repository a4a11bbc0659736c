"""Explaining an agent: fit descriptions to its choices, run each on held-out inputs, and say which fits."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from sortinterp.explanations import fitting, habits, rules
from sortinterp.explanations.explanation import Explanation, defined_by
from sortinterp.explanations.habits import CHANCE, Sample, chance_of
from sortinterp.explanations.playing import Played, Rule, in_batches, play
from sortinterp.explanations.rules import VOTES, Description
from sortinterp.models.agent import Agent
from sortinterp.models.folding import fold, softmax
from sortinterp.probes.agents.trajectories import Choose, greedy
from sortinterp.probes.agents.votes import votes_obstacle
from sortinterp.probes.hooks import checked_logits
from sortinterp.progress import progress_bar
from sortinterp.result import counted, percent
from sortinterp.tasks import MAX_EPISODE_STEPS
from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.swap import States, SwapTask

SORTED_TOLERANCE = 0.05  # how far a description's share of sorted starts may lie from the agent's

_DRAWS = 15_000
_DRAWN_SCORES = 2**19  # inputs times actions
_MOST_HELD_OUT = 2000
_FEWEST_STARTS, _MOST_STARTS = 20, 500
_PLAYED_TERMS = 1_500_000  # moves times positions times actions: the work of a linear description's source
_REFIT_STARTS = 4  # for each start of a source, which is far slower to play
_WITHIN_REACH = 0.03  # a fit that agrees so much less than is asked, on its own inputs, will not pass on others
_FITTED_RUNGS = 4
_NEAR = 0.75  # the least agreement at which the numbers of a fit are read as saying something of the agent


class Trial(NamedTuple):
    """What each description is measured against: held-out inputs, and some steps of the agent's play from them."""

    task: SwapTask
    held_out: Sample
    starts: States
    played: Played
    seed: int

    def measure(self, choose: Choose) -> dict[str, float]:
        """A description's scores, as columns of the ladder."""
        actions = choose(self.held_out.seen)
        return {
            "agreement": (actions == self.held_out.choices).mean(),
            "agreement_null": _agreement_null(self.held_out.correct, self.held_out.choices),
            "accuracy": self.held_out.is_correct(actions).mean(),
            "sorted_share": play(self.task, choose, self.starts, self.seed).sorted_share,
            "agent_sorted_share": self.played.sorted_share,
            "visited_agreement": (choose(self.played.seen) == self.played.actions).mean(),
        }

    def visited_agreement_null(self) -> float:
        correct = self.task.correct(fitting.trusted_states(self.task, self.played.seen))
        return _agreement_null(correct, self.played.actions)

    def has_learnt_to_sort(self) -> bool:
        """Whether a description could be a way of sorting.

        An untrained agent often repeats one move, which is easy to fit. And where an agent sorts next to nothing, any
        program that loops would match its share.
        """
        halfway = (self.held_out.correct.mean() + _attainable_accuracy(self.task, self.held_out)) / 2
        return bool(self.held_out.accuracy >= halfway and self.played.sorted_share > SORTED_TOLERANCE)


def explain_agent(
    agent: Agent, *, agreement: float, seed: int, progress: bool | None, own_rules: Mapping[str, Rule] | None = None
) -> Explanation:
    """The ladder of descriptions of an agent on any `SwapTask`, from its choices, and its votes if it has them."""
    task, generator = agent.swap_task, np.random.default_rng(seed)
    named = rules.users_rules(task, {} if own_rules is None else own_rules) + rules.named_rules(task)
    fitted_on, held_out = _split(agent, generator)
    starts = held_out.states[: _count_of_starts(task, held_out)]
    played = play(task, greedy(agent), starts, seed)
    steps = generator.permutation(len(played.seen))[:_MOST_HELD_OUT]
    trial = Trial(task, held_out, starts, Played(played.sorted_share, played.seen[steps], played.actions[steps]), seed)

    exact = [] if votes_obstacle(agent) else [rules.exact_votes(task, fold(agent))]
    descriptions, choosers, rows = {}, {}, []
    with progress_bar(len(named) + _FITTED_RUNGS + len(exact), "explaining", "rule", progress, leave=False) as bar:
        for each in itertools.chain(named, _fitted(agent, fitted_on, agreement), exact):
            descriptions[each.name] = each
            choosers[each.name] = in_batches(each.function or defined_by(each.source)["run"])
            rows.append({"name": each.name, "numbers": each.numbers, **trial.measure(choosers[each.name])})
            bar.update()
    ladder = _ladder(rows, trial, agreement)

    short = ladder[ladder.name != VOTES]
    row = short[short.fits].iloc[0] if short.fits.any() else short.iloc[int(short.agreement.argmax())]
    nearest = descriptions[row["name"]]
    failures = _failures(agent, held_out, choosers[nearest.name](held_out.seen))
    others = Sample(*(column[:_MOST_HELD_OUT] for column in fitted_on))
    by_words = {each.words: choosers[each.name] for each in named}
    habit = habits.main_habit(task, held_out, others, by_words, row.agreement_null)
    headline, sentences = _verdict(trial, row, nearest, habit, agreement)
    if nearest.fit is not None and _speaks_for_the_agent(trial, row):
        sentences.append(habits.meaning(task, nearest.fit, others.seen))
    sentences += habits.wrong_moves(task, held_out)
    if nearest.fit is not None:
        which = "simplest description that fits" if row.fits else "nearest description"
        sentences.append(f"The {which} {nearest.words}.")
    sentences += _evidence(trial, row, len(short))
    sentences += _where_it_fails(agent, held_out, failures)
    if exact and not row.fits:
        sentences.append(f"The description {VOTES!r} is exact: it {exact[0].words}.")
    if not rules.can_name_correct_moves(task):
        sentences.append(f"Rules that pick a correct move are tried only up to length {rules.MAX_SEARCHED_LENGTH}.")

    best = next(iter(ladder.name[ladder.fits]), None)
    sources = {name: descriptions[name].source for name in ladder.name if descriptions[name].source}
    return Explanation(tuple(sentences), ladder, best, nearest.name, held_out.seen, sources, failures, headline, agent)


def _split(agent: Agent, generator: np.random.Generator) -> tuple[Sample, Sample]:
    """Two thirds of the inputs to fit on, and others to measure on, in random order. No observation is in both."""
    task = agent.swap_task
    count = int(np.clip(_DRAWN_SCORES // task.n_actions, 3000, _DRAWS))
    is_listed = math.factorial(task.length) <= count and not task.is_noisy
    states = permutations(task.length) if is_listed else task.sample(generator, count)
    seen = task.observe(generator, states)
    whole = Sample(states, seen, checked_logits(agent.policy()(seen)), task.correct(states))
    distinct, number = np.unique(seen, axis=0, return_inverse=True)
    is_held_out = generator.permutation(len(distinct))[number.ravel()] < len(distinct) / 3
    order = generator.permutation(len(states))
    parts = order[~is_held_out[order]], order[is_held_out[order]][:_MOST_HELD_OUT]
    fitted_on, held_out = (Sample(*(column[rows] for column in whole)) for rows in parts)
    return fitted_on, held_out


def _count_of_starts(task: SwapTask, sample: Sample) -> int:
    """How many episodes a source can play in a fraction of a second. No loop ends a noisy episode early."""
    moves = MAX_EPISODE_STEPS / 2 if task.is_noisy else task.distance(sample.states).mean()
    return int(np.clip(_PLAYED_TERMS / (moves * task.length * task.n_actions), _FEWEST_STARTS, _MOST_STARTS))


def _fitted(agent: Agent, sample: Sample, agreement: float) -> Iterator[Description]:
    """The descriptions that hold numbers. Each linear one starts from the one before."""
    task, data = agent.swap_task, (sample.seen, sample.choices)
    if not len(sample.seen):  # two items have one unsorted order, and it is held out
        return
    if rules.can_name_correct_moves(task):
        yield rules.weighted_rule(task, fitting.fit_weighted(task, *data))
    count = _count_of_starts(task, sample)
    # Under noise, chance ends a loop, and no policy can avoid every wrong move. So nothing is refitted.
    sorted_share = None if task.is_noisy else play(task, greedy(agent), sample.states[:count]).sorted_share
    fitter = fitting.SortingFitter(task, *data, sample.states[: _REFIT_STARTS * count], sorted_share)
    fit = fitting.local_start(task)
    fit = fitter.fit(fit, free=fit.readout != 0, refit_above=agreement - _WITHIN_REACH)
    yield rules.local(task, fitting.on_item_scale(fit, task.length))
    fit = fitter.fit(fit, refit_above=agreement - _WITHIN_REACH)
    yield rules.linear(task, fitting.on_item_scale(fit, task.length))
    fit = fitter.fit(fitting.by_last_item(fit))  # always refitted: it is mostly the nearest where none fits
    yield rules.linear_by_last_item(task, fitting.on_item_scale(fit, task.length))


def _ladder(rows: list[dict[str, Any]], trial: Trial, agreement: float) -> pd.DataFrame:
    """Fewest numbers first, and the votes last. Among the named rules, which hold none, the best comes first."""
    ladder = pd.DataFrame(sorted(rows, key=lambda row: (row["name"] == VOTES, row["numbers"], -row["agreement"])))
    sorts_alike = (ladder.sorted_share - ladder.agent_sorted_share).abs().round(9) <= SORTED_TOLERANCE
    fits = (ladder.agreement >= agreement) & sorts_alike & trial.has_learnt_to_sort()
    return ladder.assign(visited_agreement_null=trial.visited_agreement_null(), fits=fits | (ladder.name == VOTES))


def _agreement_null(correct: Bool[np.ndarray, "batch action"], actions: Int[np.ndarray, " batch"]) -> float:
    """How often a random correct move would be the agent's."""
    return float((correct[np.arange(len(actions)), actions] / np.maximum(correct.sum(axis=1), 1)).mean())


def _verdict(trial: Trial, row: pd.Series, nearest: Description, habit: str, agreement: float) -> tuple[str, list[str]]:
    """The headline, and the sentences that open the explanation. A named rule that fits says more than any habit."""
    own = percent(trial.played.sorted_share)
    if row.fits:
        words = f"It {habit if row.numbers else nearest.words}"
        if trial.played.sorted_share < 1 - SORTED_TOLERANCE:
            words = f"This agent sorts only {own} of inputs. {words}"
        if row.numbers:
            return f"{words}. {nearest.name!r} fits, with {percent(row.agreement)} agreement", [f"{words}."]
        return f"{words} ({percent(row.agreement)} agreement)", [f"{words}."]
    if not trial.has_learnt_to_sort():
        cause = f"it has not learnt to sort, and ends up sorting {own} of inputs"
    elif row.agreement < agreement:
        cause = f"none makes {percent(agreement)} of its moves"
    else:
        cause = f"it sorts {own} of inputs, and none that makes {percent(agreement)} of its moves does the same"
    verdict = f"No short description fits this agent: {cause}"
    return f"{verdict}. The nearest is {nearest.name!r}", [f"{verdict}.", f"It {habit}."]


def _speaks_for_the_agent(trial: Trial, row: pd.Series) -> bool:
    """Whether a fitted description is near enough to the agent for its numbers to mean anything."""
    count = len(trial.held_out.seen)
    is_near = row.agreement >= _NEAR and chance_of(round(row.agreement * count), count, row.agreement_null) < CHANCE
    return bool(is_near and trial.has_learnt_to_sort())


def _evidence(trial: Trial, row: pd.Series, n_descriptions: int) -> list[str]:
    """A description's row of the ladder, in words."""
    held_out, count = trial.held_out, len(trial.held_out.seen)
    sentences = [
        f"The description {row['name']!r} ({row.numbers:,.0f} fitted numbers) makes the agent's move on "
        f"{percent(row.agreement)} of {count:,} held-out inputs; a random correct move would on "
        f"{percent(row.agreement_null)}. On the lists that the agent meets as it sorts, these shares are "
        f"{percent(row.visited_agreement)} and {percent(row.visited_agreement_null)}.",
        f"Run to the end on {len(trial.starts):,} held-out inputs, the description sorts {percent(row.sorted_share)} "
        f"and the agent {percent(row.agent_sorted_share)}. The agent's accuracy is {percent(held_out.accuracy)}, and "
        f"a random move's {percent(held_out.correct.mean())}.",
    ]
    if row.fits and chance_of(round(row.agreement * count), count, row.agreement_null) * n_descriptions > CHANCE:
        sentences.append("With so few inputs and so little choice, a random correct move might do as well.")
    return sentences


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
    task, second, first = agent.swap_task, failures[failures.described_rank == 2], failures.iloc[0]
    how = f"The two differ on {counted(len(failures), 'input')}. On {len(second):,} of those, the description's move"
    how += " is the agent's second choice"
    if agent.has_network and len(second):
        how += f" (median probability {second.described_probability.median():.2f}, against"
        how += f" {second.probability.median():.2f} for the first)"
    own, described = (habits.move_in_words(task, action) for action in (first.action, first.described_action))
    example = f"For example, on {list(first.sequence)} the agent chooses {own}, and the description {described}"
    sentences = [f"{how}.", f"{example}." if task.swaps is None else f"{example} (counting from 0)."]
    differs = np.isin(np.arange(len(sample.seen)), failures.index)
    groups = _groups(task, sample)
    chances = {words: chance_of(differs[rows].sum(), rows.sum(), differs.mean()) for words, rows in groups.items()}
    which = min(chances, key=chances.__getitem__)
    if chances[which] * len(groups) < CHANCE:  # among so many groups, some always stand out a little
        rows = differs[groups[which]]
        sentences.insert(1, f"They differ more often on inputs that {which}: {rows.sum():,} of {len(rows):,}.")
    return sentences


def _groups(task: SwapTask, sample: Sample) -> dict[str, Bool[np.ndarray, " batch"]]:
    """Kinds of input, by what is said of them."""
    groups = {f"end in the token {token}": sample.seen[:, -1] == token for token in range(task.n_tokens)}
    measures = [("need", "move", task.distance(sample.states)), ("have", "correct move", sample.correct.sum(axis=1))]
    for verb, noun, counts in measures:
        low, high = np.quantile(counts, [0.25, 0.75], method="nearest").tolist()
        groups[f"{verb} at most {counted(low, noun)}"] = counts <= low
        groups[f"{verb} at least {counted(high, noun)}"] = counts >= high
    return groups
