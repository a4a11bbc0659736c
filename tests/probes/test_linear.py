import numpy as np
import pandas as pd
import pytest

import sortinterp as si
from sortinterp.probes.activations.linear import held_out_accuracy
from tests.probes.zoo import ZOO, close


def test_accuracy_is_the_bayes_rate_on_gaussians_at_any_scale():
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=8000)
    features = generator.normal(size=(8000, 3)) + np.outer(2 * labels - 1, [1, 0, 0])
    mixed = features @ (generator.normal(size=(3, 5)) * [1e-2, 1, 1, 1, 1e2]) + 7
    close(held_out_accuracy(mixed, labels[None], 4000), 0.8413, atol=0.015)


def test_a_class_between_two_others_is_found_and_memorising_earns_nothing():
    generator = np.random.default_rng(0)
    labels = generator.integers(5, size=(1, 400))
    assert held_out_accuracy(labels.T.astype(float), labels, 300) == 1
    assert held_out_accuracy(generator.normal(size=(400, 300)), labels, 200) < 0.3


def test_the_hand_built_agent_holds_every_order_only_after_attention():
    agent = si.reference_agent(5)
    after, before = si.linear_probe(agent), si.linear_probe(agent, site="resid_pre")
    assert after.target.value_counts().to_dict() == {"order": 10, "token": 5}
    assert after.accuracy.min() > 0.95
    assert after.untrained_accuracy.mean() < 0.9
    assert before.accuracy.iloc[-1] == before.untrained_accuracy.iloc[-1] == 1  # the last token is in its embedding
    assert before.query("target == 'order' and other < 4").accuracy.max() < 0.7


def test_repeats_cannot_leak_into_the_test_set():
    agent, inputs = si.reference_agent(4), si.permutations(4)
    table = si.linear_probe(agent, np.vstack([inputs, inputs + 1]), test_share=0.5)
    pd.testing.assert_frame_equal(table, si.linear_probe(agent, test_share=0.5))
    assert (table.n_test == 12).all()
    with pytest.raises(ValueError, match="at least 4 distinct inputs"):
        si.linear_probe(agent, [inputs[0]] * 9)


def test_a_model_with_bos_and_letters():
    table = si.linear_probe(ZOO["bos"]()[0], site="resid_pre", layer=0).query("target == 'token'")
    assert table.position.tolist() == [0, 1, 2, 3]
    assert table.accuracy.round().tolist() == [0, 0, 0, 1]
