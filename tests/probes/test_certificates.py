import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from tests.helpers import OUTSIDE_AGENTS, outside_agent, random_agent


def is_wrong(agent, sequence):
    action = agent.model(torch.tensor([sequence]))[0, -1].argmax()
    return sequence[action] < sequence[action + 1]


@pytest.mark.parametrize("name", OUTSIDE_AGENTS)
def test_outside_agents_hold_exactly_where_they_make_no_error(name):
    agent, expected = outside_agent(name)
    certificate = si.certify(agent)
    assert certificate.holds is bool(certificate) is (expected["wrong"] == 0)
    assert (certificate.margin > 0) == certificate.holds
    assert certificate.counterexample is None if certificate else is_wrong(agent, certificate.counterexample)


@given(st.integers(2, 5), st.integers(0, 1000))
def test_the_counterexample_is_the_first_error(length, seed):
    agent, inputs = random_agent(length, seed=seed), si.permutations(length).tolist()
    errors = [row for row, action in zip(inputs, agent.act(inputs), strict=True) if row[action] < row[action + 1]]
    certificate = si.certify(agent)
    assert certificate.counterexample == (errors[0] if errors else None)
    assert certificate.checked == (inputs.index(errors[0]) + 1 if errors else len(inputs))


@pytest.mark.parametrize("length", [9, pytest.param(10, marks=pytest.mark.slow)])
def test_every_chunk_is_checked(length):
    certificate = si.certify(si.reference_agent(length))
    assert (certificate.holds, certificate.method) == (True, "enumeration")
    assert certificate.checked == math.factorial(length) - 1


def test_a_hook_counts():
    agent = si.reference_agent(4)
    with si.intervene(agent, site="pattern", values=[1, 0, 0, 0]):
        assert si.certify(agent).counterexample == [0, 1, 3, 2]


def test_longer_agents_are_refused():
    with pytest.raises(ValueError, match="limit is length 10"):
        si.certify(si.reference_agent(11))
