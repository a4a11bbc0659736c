"""Probes on models whose mechanism is known."""

import numpy as np
import pytest

import sortinterp as si
from sortinterp import rasp
from tests.rasp.tracr_objects import outside_tracr


@pytest.fixture(scope="module")
def decoyed():
    """The sort, with a head that copies the previous token and an MLP that reads the output. Nothing reads those."""
    program = rasp.sort()
    previous = rasp.Aggregate(rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == query - 1), rasp.tokens)
    decoys = [previous.named("decoy_head"), (program % 2).named("decoy_mlp")]
    return rasp.compile(program, vocab=range(6), max_length=5, decoys=decoys)


def test_the_decoys_are_active(decoyed):
    head, mlp = decoyed.operation("decoy_head"), decoyed.operation("decoy_mlp")
    assert (head.layer, head.head, mlp.layer) == (0, 2, 1)
    cache = si.capture(decoyed, [[5, 0, 3, 3, 1], [2, 4, 4, 0, 2]])
    for first, second in (cache["z", 0][:, :, 2], cache["mlp_out", 1]):
        assert (first - second).abs().max() == 1


@pytest.mark.parametrize("probe", ["patch", "zero", "mean"])
def test_probes_find_the_programs_components_and_not_the_decoys(decoyed, probe):
    clean, corrupted = si.make_pairs(decoyed, kind="random", samples=32)

    def found(site, by):
        if probe == "patch":
            table = si.patch(decoyed, clean, corrupted, site=site)
        else:
            table = si.ablate(decoyed, clean, site=site, method=probe)
        effects = table.groupby(by)["value"].max()
        assert ((effects > 0.05) | (effects.abs() < 1e-6)).all()
        return set(effects.index[effects > 0.05])

    assert found("z", ["layer", "head"]) == {(0, 0), (0, 1), (1, 0)}
    assert found("mlp_out", "layer") == {0}


def policy(name):
    if name == "tracr":
        return si.from_tracr(outside_tracr("first_descent")[0])
    return rasp.compile(getattr(rasp, name)(), vocab=range(6), max_length=6)


@pytest.mark.parametrize("name", ["first_descent", "largest_descent", "tracr"])
def test_a_compiled_policy_is_an_agent(name, tmp_path):
    agent, inputs = si.Agent.from_model(policy(name)), si.permutations(6)
    drops = inputs[:, :-1] - inputs[:, 1:]
    np.testing.assert_array_equal(agent.act(inputs), (drops if name == "largest_descent" else drops > 0).argmax(axis=1))
    scores = si.evaluate(agent, inputs[::7])
    assert (scores.accuracy, scores.sorted_share) == (1, 1)
    assert si.certify(agent).holds
    assert agent.sort([60, 10, 30, 20, 50, 40]).states[-1] == [10, 20, 30, 40, 50, 60]
    table = si.patch(agent, [0, 1, 2, 3, 5, 4], [1, 0, 2, 3, 5, 4], site="resid_pre", layers=0)
    assert set(table.position) == set(range(-1, 6))
    assert table.value[table.position.isin([-1, 2, 3, 4, 5])].abs().max() < 1e-6  # the tokens there are the same
    assert "BOS" in si.views.attention(agent, inputs[:2]).html()
    assert si.load(agent.save(tmp_path / "agent.safetensors")).act([1, 3, 2, 4, 5, 6]) == 1


def test_a_policy_serves_shorter_lengths():
    assert si.certify(si.Agent.from_model(policy("first_descent"), length=4)).holds
