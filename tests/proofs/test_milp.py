"""The parts of a proof against brute force. A verdict needs only one error found; soundness needs none lost."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from sortinterp.models.folding import fold
from sortinterp.proofs.milp import Outcome, first_cases, solve, split
from tests.helpers import random_agent

SCALES = st.sampled_from([0, 0.3, 1, 4, 30])


def members(case):
    positions = np.arange(len(case.allowed))
    return [
        tokens
        for tokens in itertools.permutations(positions.tolist())
        if case.allowed[tokens, positions].all() and (case.only_input or case.needed[tokens, positions].any())
    ]


def descend(folded, case, depth, generator):
    """A random case that lies `depth` divisions below this one, or fewer."""
    for _ in range(depth):
        if case.only_input is None and (parts := [part for part in split(folded, case) if members(part)]):
            case = parts[generator.integers(len(parts))]
    return case


@given(st.integers(2, 4), st.integers(0, 1000), SCALES)
def test_dividing_loses_and_repeats_no_input(length, seed, scale):
    folded, pending, reached = fold(random_agent(length, seed=seed, scale=scale)), first_cases(length), Counter()
    while pending:
        case = pending.pop()
        if case.only_input:
            reached[case.only_input, case.action] += 1
        else:
            pending += split(folded, case)
    assert reached == Counter(itertools.product(itertools.permutations(range(length)), range(length - 1)))


@pytest.mark.filterwarnings("ignore:Unrecognized options")
@given(st.integers(3, 5), st.integers(0, 1000), SCALES, st.integers(0, 6))
def test_the_solutions_include_every_error(length, seed, scale, depth):
    agent, generator = random_agent(length, seed=seed, scale=scale), np.random.default_rng(seed)
    folded, inputs = fold(agent), si.permutations(length)
    chosen = dict(zip(map(tuple, inputs.tolist()), agent.act(inputs), strict=True))
    errors = {tokens: action for tokens, action in chosen.items() if tokens[action] < tokens[action + 1]}
    cases = first_cases(length)
    with_errors = [case for case in cases if any(errors.get(tokens) == case.action for tokens in members(case))]
    case = descend(folded, generator.choice(with_errors or cases), depth, generator)
    inside = members(case)
    while isinstance(found := solve(folded, case, 60), tuple):
        assert found in inside
        assert found in chosen
        assert found[case.action] < found[case.action + 1]
        assert found not in case.excluded
        case = case.without(found)
    assert found is Outcome.INFEASIBLE
    assert {tokens for tokens in inside if errors.get(tokens) == case.action} <= set(case.excluded)
