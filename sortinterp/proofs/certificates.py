"""Proving that a model is right on every input, or finding one on which it is wrong."""

from __future__ import annotations

import dataclasses
import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sortinterp import checks
from sortinterp.cores import available_cores
from sortinterp.lazy import pd
from sortinterp.models.agent import Agent, as_agent
from sortinterp.models.folding import fold, folding_obstacle
from sortinterp.models.forward import fast_pass
from sortinterp.models.network import Network, check_finite
from sortinterp.models.protocol import AdaptedModel
from sortinterp.models.sorter import Sorter
from sortinterp.probes.tables import long_table
from sortinterp.proofs.bounds.scope import bounds_obstacle
from sortinterp.proofs.checker import proves
from sortinterp.proofs.judges import AgentJudge, Judge, SequenceJudge, judged_model, sequence_judges
from sortinterp.proofs.search import CounterexampleSearch, climb_from_samples, run_every_input
from sortinterp.result import Result, counted, number, percent
from sortinterp.tasks.sequence import SequenceTask

AGENT_METHODS, SEQUENCE_METHODS = ("enumeration", "search", "solver"), ("enumeration", "search", "bounds")
FEW_INPUTS = 5_000_000  # enumerated by default: an agent up to length 10
MAX_ENUMERATED = 500_000_000  # when asked for: an agent up to length 12, which takes minutes
MAX_WORKERS = 1024
_SEARCH_PART = 0.02  # of the time limit, which the bounds leave for a search


@dataclass(frozen=True, repr=False)
class Certificate(Result):
    """Whether a model is right on every input of its task. It is true in an `if` only where that is proved.

    An agent is right if its move lowers the distance, so one that holds sorts every input, in the fewest moves. Any
    other model is right if its whole answer is.

    Attributes:
        holds: True if the model is always right, False if it is not, None if that was not decided.
        counterexample: An input on which the model is wrong; None if none was found.
        method: The method that decided it, or the last that was tried.
        checked: The number of inputs that were run. Only enumeration runs them all.
        margin: The least lead, over those inputs, of the right move's or output's logit over the best wrong one's. If
            it is as small as float32's rounding, another device or precision may choose otherwise. Inputs that were
            not run may have a lower one.
        completed: The share of the proof that was done: of the cases for the solver, and otherwise of the inputs.
        proof: The kind of proof, where the model holds. `"exact"`: `bounds` have been checked in exact arithmetic.
            `"floating-point"`: it rests on running the model, or on bounds that were computed with rounding.
        bounds: The steps of an exact proof, as JSON values, for `check_proof`; otherwise None.
        proved_share: At least this share of all inputs is answered rightly, for each target. Every input counts once,
            whatever its length, and whether or not the task's sampler would draw it.
        output: What a sequence model gives for the counterexample.
        answer: What it should give.
        target: The target on which it is wrong, where there are several.
        note: What the bounds rest on; or, after a search, the method that could give a proof.
    """

    holds: bool | None
    counterexample: list[Any] | None
    method: str
    checked: int
    margin: float
    completed: float
    proof: str | None = None
    bounds: list[Any] | None = field(default=None, hash=False)
    proved_share: float = 0.0
    output: Any = field(default=None, hash=False)
    answer: Any = field(default=None, hash=False)
    target: str | None = None
    note: str = ""

    def __bool__(self) -> bool:
        return self.holds is True

    def to_frame(self) -> pd.DataFrame:
        """A number a row, as `metric` and `value`. `holds` is 1, 0 or NaN."""
        names = "holds", "checked", "margin", "completed", "proved_share"
        return long_table([], [{name: getattr(self, name) for name in names}])

    def _sentences(self) -> list[str]:
        words = self._proof_words() if self.holds else [self._shortfall()]
        if not self.holds and self.method == "bounds":
            rounded_down = math.floor(self.proved_share * 1e3) / 1e3
            share = f"at least {percent(rounded_down)}" if rounded_down else "less than 0.1%"
            words.append(f"The proof that its whole answer is right covers {share} of all inputs.")
        elif self.holds is False and self.method == "enumeration" and self.completed == 1:
            words.append(f"It is right on {percent(self.proved_share)} of all inputs, each of which was run.")
        return [*words, self.note] if self.note else words

    def _shortfall(self) -> str:
        if self.answer is not None:
            target = "" if self.target is None else f" for the target {self.target!r}"
            return f"Not always right: on {self.counterexample} it gives {self.output!r}{target}, not {self.answer!r}."
        if self.holds is False:
            return f"Not always right: the move on {self.counterexample} is wrong."
        if self.method == "search":
            return f"Not decided: a search of {counted(self.checked, 'input')} found no error, but proves nothing."
        if self.method == "bounds":
            return "Not decided: no error was found, but the bounds on its logits do not cover every input."
        return f"Not decided: time ran out with {percent(self.completed)} of the proof done, and no error found."

    def _proof_words(self) -> list[str]:
        if self.method == "enumeration":
            lead = f"The right logit leads every wrong one by at least {number(self.margin)}."
            return [f"Proved right on every input, by running all {self.checked:,} of them.", lead]
        if self.method == "bounds":
            return ["Proved right on every input, by bounds on its logits."]
        words = ["Proved right on every input, by linear programming. The proof was checked in exact arithmetic."]
        if self.proof != "exact":
            words.append("The inputs on which two moves tie were run instead, so this is a floating-point proof.")
        return words

    def _has_figure(self) -> bool:
        return False


class Limits(NamedTuple):
    """What a proof may use: the time until a reading of `time.monotonic`, threads, and a progress bar."""

    deadline: float
    workers: int
    progress: bool | None

    @classmethod
    def starting_now(cls, time_limit: Any, workers: Any, progress: bool | None) -> Limits:
        has_no_limit = time_limit is None or (isinstance(time_limit, float) and time_limit == math.inf)
        seconds = math.inf if has_no_limit else checks.real("time_limit", time_limit, 0)
        workers = available_cores() if workers is None else checks.whole("workers", workers, 1, MAX_WORKERS)
        return cls(time.monotonic() + seconds, workers, progress)

    def is_late(self) -> bool:
        return time.monotonic() >= self.deadline

    def with_part(self, part: float) -> Limits:
        """With a part of the time that is left."""
        now = time.monotonic()
        return self._replace(deadline=now + (self.deadline - now) * part)


def certify(
    model: Any,
    *,
    method: str | None = None,
    time_limit: float | None = 600,
    workers: int | None = None,
    progress: bool | None = None,
    task: SequenceTask | None = None,
) -> Certificate:
    """Prove that a model is right on every input of its task, or find one on which it is wrong.

    If there are at most five million inputs, as for an agent up to length 10, each is run, and any hooks on the model
    act. Otherwise a search looks for a counterexample. For an agent, a solver then takes over, whose proof is checked
    in exact arithmetic. It needs adjacent swaps, one layer, one head and no hooks.

    Args:
        model: An agent, a sorter or a compiled model. An agent's task must have no noise and no hidden items.
        method: One method alone. `"enumeration"` runs up to 500 million inputs, and for a sequence model goes on
            after an error, so that `proved_share` is exact. `"search"` serves any model, but can only refute.
            `"solver"` is for agents. `"bounds"` gives a `proved_share` for a one-layer sorter that generates.
        time_limit: The seconds after which to give up, with `holds` as None. None sets no limit.
        workers: The threads of the solver or the bounds; one for each core unless given.
        progress: Whether to show a bar; by default only in a terminal or notebook.
        task: What a sequence model should do, in place of its own task. A compiled model is otherwise taken to sort.

    Example:
        >>> certificate = si.certify(si.reference_agent(length=6))
        >>> certificate.holds, certificate.checked
        (True, 719)
        >>> certificate = si.certify(si.reference_agent(length=12))
        >>> certificate.holds, certificate.method, certificate.proof
        (True, 'solver', 'exact')
        >>> si.certify(si.rasp.compile(si.rasp.sort(), vocab=range(4), max_length=4)).holds
        True
    """
    subject, limits = judged_model(model, task), Limits.starting_now(time_limit, workers, progress)
    if isinstance(subject, Agent):
        return certify_agent(subject, agent_methods(subject, method), limits)
    judges, found = sequence_judges(subject, task), []
    for index, (name, judge) in enumerate(judges.items()):
        part = _certify_sequences(judge, method, limits.with_part(1 / (len(judges) - index)))
        found.append(dataclasses.replace(part, target=name if len(judges) > 1 and part.holds is False else None))
    return dataclasses.replace(
        min(found, key=lambda part: [False, None, True].index(part.holds)),
        checked=sum(part.checked for part in found),
        **{name: min(getattr(part, name) for part in found) for name in ("margin", "completed", "proved_share")},
    )


def check_proof(model: Any, bounds: Any) -> bool:
    """Whether `bounds` prove, in exact arithmetic and with no solver, that an agent is right on every input.

    False says only that these bounds do not prove it, as after a change to the weights.

    Args:
        model: An agent that the solver of `certify` serves.
        bounds: A `Certificate`, or its `bounds`, which can be kept as JSON.

    Example:
        >>> agent = si.reference_agent(length=5)
        >>> bounds = si.certify(agent, method="solver").bounds
        >>> si.check_proof(agent, bounds), si.check_proof(si.quantize(agent, bits=2), bounds)
        (True, False)
    """
    subject, bounds = as_agent(model), bounds.bounds if isinstance(bounds, Certificate) else bounds
    if obstacle := _solver_obstacle(subject):
        raise ValueError(f"bounds cannot prove this agent: {obstacle}. See sortinterp.certify for other methods.")
    remedy = 'Pass those of sortinterp.certify(agent, method="solver"), for an agent that holds.'
    if not isinstance(bounds, list | tuple) or len(bounds) != subject.length:
        raise ValueError(f"bounds must be a list with an entry for each of the {subject.length} tokens. {remedy}")
    check_finite(weights := subject.network.weights())
    try:
        return proves(weights, bounds)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"these bounds are damaged ({error!r}). {remedy}") from error


def agent_methods(agent: Agent, method: str | None = None) -> tuple[str, ...]:
    """The methods to try in turn, unless one of them cannot serve this agent."""
    task, size = agent.swap_task, math.factorial(agent.length) - 1
    if task.is_noisy:
        raise ValueError(
            f"no agent is right on every observation of {task.describe()}, so there is nothing to prove. For the same "
            "moves with every item in view, pass agent.on(dataclasses.replace(agent.task, noise=0, hidden=0))."
        )
    by_default = ("enumeration",) if size <= FEW_INPUTS else ("search", "solver")
    methods = by_default if method is None else (checks.one_of("for an agent, method", method, AGENT_METHODS),)
    if "solver" in methods and (obstacle := _solver_obstacle(agent)):
        raise ValueError(
            f"the solver cannot prove this agent of length {agent.length}: {obstacle}. It needs adjacent swaps, one "
            f"attention-only layer, one head, no norm and no hooks. {_other_methods(AgentJudge(agent))}"
        )
    return methods


def _other_methods(judge: Judge, failed: str = "") -> str:
    provers = " or ".join(each for each in _provers(judge) if each != f'method="{failed}"')
    search = 'certify(model, method="search") looks for a counterexample'
    return f"{search}, and {provers} can give a proof." if provers else f"{search}."


def _solver_obstacle(agent: Agent) -> str | None:
    if not agent.swap_task.is_plain:
        return f"it sorts {agent.task.describe()}"
    if obstacle := folding_obstacle(agent):
        return obstacle
    heads = agent.network.architecture.n_heads
    return f"it has {heads} heads" if heads > 1 else None


def certify_agent(agent: Agent, methods: tuple[str, ...], limits: Limits) -> Certificate:
    """`certify`, with its arguments already checked."""
    search = CounterexampleSearch(AgentJudge(agent))
    for method in methods:
        found = _solved(agent, search, limits) if method == "solver" else _by_running(search, method, limits)
        if found.holds is False:
            break
    return found


def _certify_sequences(judge: SequenceJudge, method: str | None, limits: Limits) -> Certificate:
    search = CounterexampleSearch(judge)
    if method is None:
        found = _by_running(search, "enumeration" if judge.size <= FEW_INPUTS else "search", limits)
    elif checks.one_of("for a sequence model, method", method, SEQUENCE_METHODS) == "bounds":
        found = _bounded(search, limits)
    else:
        found = _by_running(search, method, limits, to_first_error=False)
    if found.holds and found.method == "enumeration" and _was_misled_by_fast_pass(judge.model):
        return _certify_sequences(judge, method, limits)
    if found.method == "search" and found.holds is None and (provers := _provers(judge)):
        return dataclasses.replace(found, note=f"For a proof, try {' or '.join(provers)}.")
    if found.counterexample is None:
        return found
    mistake = judge.mistake(found.counterexample)
    return dataclasses.replace(found, counterexample=list(mistake.input), output=mistake.output, answer=mistake.answer)


def _was_misled_by_fast_pass(model: AdaptedModel) -> bool:
    """Build the `HookedTransformer`, if the fast pass has so far run unchecked, and say whether the two differ."""
    if not model.has_network or model.network.is_built:
        return False
    return fast_pass(Network.from_module(model.model)) is None


def _provers(judge: Judge) -> list[str]:
    """The methods that could prove a model right, as they are written in a call."""
    can_serve = {
        "solver": isinstance(judge, AgentJudge) and not _solver_obstacle(judge.agent),
        "bounds": isinstance(judge, SequenceJudge) and not _bounds_obstacle(judge),
        "enumeration": judge.size <= MAX_ENUMERATED,
    }
    return [f'method="{name}"' for name, serves in can_serve.items() if serves]


def _certificate(search: CounterexampleSearch[Judge], method: str, completed: float, share: float) -> Certificate:
    """The verdict of a method that did `completed` of its work, and proved `share` of the inputs right."""
    holds = proof = None
    if search.errors:
        holds = False
    elif share == 1:
        holds, proof = True, "floating-point"
    record = search.counterexample, method, search.checked, search.margin
    return Certificate(holds, *record, completed, proof, proved_share=share)


def _by_running(
    search: CounterexampleSearch[Judge], method: str, limits: Limits, *, to_first_error: bool = True
) -> Certificate:
    """Search or enumeration, which serve every model."""
    if method == "search":
        climb_from_samples(search, lambda: bool(search.errors) or limits.is_late())
        return _certificate(search, method, 0.0, 0.0)
    if search.judge.size > MAX_ENUMERATED:
        raise ValueError(
            f"this task has about 10^{math.log10(search.judge.size):.1f} inputs, and the limit for enumeration is "
            f"{MAX_ENUMERATED:,}. {_other_methods(search.judge)}"
        )
    total = run_every_input(search, limits.is_late, limits.progress, to_first_error=to_first_error) + search.checked
    return _certificate(search, method, search.checked / total, (search.checked - search.wrong) / total)


def _solved(agent: Agent, search: CounterexampleSearch[AgentJudge], limits: Limits) -> Certificate:
    """The solver's verdict. It is exact if the bounds are a whole proof, with no tie left out."""
    from sortinterp.proofs.solver import is_tie, prove  # SciPy's optimisers are slow to import

    n, folded, weights = agent.length, fold(agent), agent.network.weights()
    closed = prove(folded, search, *limits)
    if len(closed) < n * (n - 1):
        return _certificate(search, "solver", len(closed) / (n * (n - 1)), 0.0)
    bounds = [[closed[last, action] for action in range(n - 1)] for last in range(n)]
    if proves(weights, bounds):
        return dataclasses.replace(_certificate(search, "solver", 1.0, 1.0), proof="exact", bounds=bounds)
    if proves(weights, bounds, is_exempt=partial(is_tie, folded)):
        return _certificate(search, "solver", 1.0, 1.0)
    raise RuntimeError(
        "the exact checker rejects the solver's bounds, and not for a tie, so nothing is proved. Attention so sharp "
        f"that its weights underflow can cause this. {_other_methods(search.judge, failed='solver')}"
    )


def _bounds_obstacle(judge: SequenceJudge) -> str | None:
    return bounds_obstacle(judge.model) if isinstance(judge.model, Sorter) else "it is a compiled model"


def _bounded(search: CounterexampleSearch[SequenceJudge], limits: Limits) -> Certificate:
    """The share of inputs that the bounds prove, and a counterexample if they or a search meet one."""
    if obstacle := _bounds_obstacle(search.judge):
        raise ValueError(
            f"the bounds cannot serve this model: {obstacle}. They need a sorter of distinct items that generates its "
            f"answer, with one attention-only layer and no hooks. {_other_methods(search.judge)}"
        )
    from sortinterp.proofs.bounds.prover import prove_share  # Numba is slow to import

    assert isinstance(search.judge.model, Sorter)
    share, suspect, note = prove_share(search.judge.model, *limits.with_part(1 - _SEARCH_PART))
    if suspect is not None:
        search.run(np.array([suspect]))
    if share < 1 and not search.errors:
        _by_running(search, "search", limits)
    return dataclasses.replace(_certificate(search, "bounds", share, share), note=note)
