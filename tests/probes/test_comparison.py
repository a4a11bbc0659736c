import numpy as np
import pytest

import sortinterp as si
from sortinterp import rasp
from sortinterp.models.adapter import Adapter
from sortinterp.models.architecture import Architecture
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.activations.readout import LinearReadout
from tests.helpers import random_agent, random_network
from tests.sorter_helpers import random_on


@pytest.fixture(scope="module")
def sort():
    return rasp.compile(rasp.sort(), range(5), 4)


@pytest.fixture(scope="module")
def random_sorter():
    shape = Architecture(1, 2, 8, 4, n_ctx=4, d_vocab=5, d_vocab_out=5, d_mlp=6, attention_dir="bidirectional")
    return AdaptedModel(random_network(shape, scale=2), Adapter.for_token_ids(shape))


def policy(program, length=5):
    return rasp.compile(program, range(length), length)


def test_a_model_is_like_its_saved_copy(sort, tmp_path):
    result = si.compare(sort, si.load(sort.save(tmp_path / "sort.safetensors")))
    assert (result.names, result.n_inputs, result.agreement) == (("compiled a", "compiled b"), 625, 1)
    assert result.cka.query("layer_a == layer_b and site_a == site_b").cka.tolist() == pytest.approx([1] * 5)
    own = result.attention.query("layer_a == layer_b and head_a == head_b")
    assert own.similarity.tolist() == pytest.approx([1] * 4)
    assert own.operation_a.tolist() == ["run_start", "run_end", "sort", "(unused)"]
    assert own.shuffled_null[:3].max() < 0.8


def test_a_variable_is_read_from_the_layer_that_computes_it(sort):
    table = si.compare(sort, sort).readout.query("source == 'compiled a'").set_index(["variable", "layer", "site"])
    for variable, before, after in [
        ("run_start", (0, "resid_pre"), (0, "resid_mid")),
        ("sort", (0, "resid_post"), (1, "resid_mid")),
    ]:
        assert table.score[variable, *before] < 0.8
        assert table.score[variable, *after] == 1
        assert table.baseline[variable, *after] < table.control[variable, *after] < 1


def test_a_numerical_variable_is_scored_by_r2():
    fraction = rasp.compile(rasp.frac_prevs(rasp.tokens == "x"), "xy", 6)
    result = si.compare(fraction, fraction)
    scores = result.readout.query("variable == 'frac_prevs' and source == 'compiled a'")
    assert set(scores.measure) == {"r2"}
    assert scores.score.iloc[0] < 0.6
    assert scores.score.iloc[-1] == pytest.approx(1)
    assert result.metrics.empty
    assert si.compare(fraction, rasp.compile(rasp.frac_prevs(rasp.tokens == "y"), "xy", 2)).position_agreement == 0.25


def test_every_number_against_the_activations(sort, random_sorter):
    inputs = np.array(list(np.ndindex(5, 5, 5, 5)))[::11]
    result = si.compare(sort, random_sorter, inputs=inputs, names=("ideal", "random"))
    ours, theirs = si.capture(sort, inputs), si.capture(random_sorter, inputs)
    right = random_sorter.output_logits(random_sorter.adapter.batch(inputs)).argmax(axis=2) == np.sort(inputs)
    assert (result.agreement, result.position_agreement) == (right.all(axis=1).mean(), right.mean())
    assert result.metrics.query("metric == 'token_accuracy'").value.tolist() == [1, right.mean()]

    centring = np.eye(inputs.size) - 1 / inputs.size
    streams = ours["resid_post", 1][:, 1:].flatten(0, 1).numpy(), theirs["resid_mid", 0].flatten(0, 1).numpy()
    first, second = (centring @ x @ x.T @ centring for x in streams)
    cka = result.cka.set_index(["layer_a", "site_a", "layer_b", "site_b"]).cka[1, "resid_post", 0, "resid_mid"]
    assert cka == pytest.approx((first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second), abs=1e-5)

    not_larger = inputs[:, None, :] <= inputs[:, :, None]
    distance = (
        np.abs(not_larger / not_larger.sum(axis=2, keepdims=True) - theirs["pattern", 0][:, 1].numpy()).sum(axis=2) / 2
    )
    similarity = result.attention.query("operation_a == 'run_end' and head_b == 1").similarity.item()
    assert similarity == pytest.approx(1 - distance.mean(), abs=1e-5)


def test_a_compiled_policy_is_compared_as_an_agent():
    reference, inputs = si.reference_agent(length=5), si.permutations(5)
    result = si.compare(reference, policy(rasp.first_descent(), length=6))
    assert result.agreement == (reference.act(inputs) == (np.diff(inputs) < 0).argmax(axis=1)).mean()
    assert result.metrics.query("metric == 'accuracy'").value.tolist() == [1, 1]
    assert set(result.readout.model) == {"agent"}
    assert "descent" in set(result.readout.variable)
    labels = [line.split("  ")[1] for line in repr(result).splitlines() if line.startswith("  ")]
    assert labels[1:3] == ["accuracy", "accuracy baseline"]


def test_an_agent_made_from_a_compiled_policy_keeps_its_variables():
    agent = si.Agent.from_model(policy(rasp.first_descent()))
    assert "descent" in set(si.compare(agent, si.reference_agent(length=5)).readout.variable)


def test_two_agents_and_their_bare_models():
    first, second, inputs = random_agent(4, seed=0), random_agent(4, seed=1, n_layers=2), si.permutations(4)
    for pair in [(first, second), (first, second.model), (first.model, second.model)]:
        result = si.compare(*pair)
        assert result.agreement == (first.act(inputs) == second.act(inputs)).mean()
        assert result.readout.empty


def test_one_input_is_enough_and_a_sorted_one_has_no_metrics():
    result = si.compare(si.reference_agent(length=3), policy(rasp.first_descent(), 3), inputs=[1, 2, 3])
    assert result.n_inputs == 1
    assert result.metrics.empty
    assert result.readout.empty


def test_inputs_are_those_that_both_models_take(sort):
    result = si.compare(sort, rasp.compile(rasp.sort_unique(), range(2, 9), 6))
    assert (result.n_inputs, result.agreement) == (6, 1)  # the orders of 2, 3 and 4


def test_a_sort_that_may_output_none_is_scored(sort):
    rank = rasp.SelectorWidth(rasp.Select(rasp.tokens, rasp.tokens, rasp.Comparison.LT))
    naive = rasp.compile(rasp.Aggregate(rasp.Select(rank, rasp.indices, rasp.Comparison.EQ), rasp.tokens), range(5), 4)
    result = si.compare(naive, sort)
    assert result.agreement == 120 / 625  # the inputs without repeats
    assert result.metrics.query("metric == 'sequence_accuracy'").value.tolist() == [120 / 625, 1]


def test_noise_cannot_be_read_and_a_scalar_code_can():
    generator = np.random.default_rng(0)
    classes, noise = generator.integers(8, size=800), generator.normal(size=(800, 100))
    targets, blank = classes[None], LinearReadout(np.ones((800, 2)), 400)
    assert LinearReadout(noise, 400).discriminant_accuracy(targets) < 0.2
    assert LinearReadout(noise, 400).r2(targets * 1.0) < 0
    assert (
        LinearReadout(np.column_stack([noise[:, :3], classes + noise[:, 0]]), 400).discriminant_accuracy(targets) == 1
    )
    assert blank.discriminant_accuracy(targets) == blank.chance(targets)


def test_models_of_different_tasks_are_refused(sort, random_sorter):
    agent = si.reference_agent(length=4)
    for a, b, message in [
        (agent, si.reference_agent(length=5), "4 items and the other 5"),
        (agent, sort, "one chooses a swap"),
        (random_sorter, agent, "one chooses a swap"),
        (sort, rasp.compile(rasp.sort(), "ab", 4), "no value in common"),
    ]:
        with pytest.raises(ValueError, match=message):
            si.compare(a, b)
    with pytest.raises(ValueError, match="two different names"):
        si.compare(sort, sort, names=("x", "x"))


def test_a_generating_sorter_is_compared_where_it_predicts_its_answer():
    task = si.SequenceTask("reverse", 3, 4, autoregressive=True, bos=0, separator=1, first_token=2)
    sorter, ideal, inputs = random_on(task, seed=3), rasp.compile(rasp.reverse(), range(4), 3), task.every_input()
    result, right = si.compare(ideal, sorter), np.array(sorter(inputs)) == inputs[:, ::-1]
    assert 0 < result.position_agreement == right.mean()
    assert result.metrics.query("metric == 'token_accuracy'").value.tolist() == pytest.approx([1, right.mean()])

    streams = si.capture(ideal, inputs)["resid_pre", 0][:, 1:], si.capture(sorter, inputs)["resid_post", 1][:, 4:]
    first, second = (
        np.inner(x, x) for x in (each.flatten(0, 1).numpy() - each.numpy().mean((0, 1)) for each in streams)
    )
    table = result.to_frame()
    cka = table.query("layer_a == 0 and site_a == 'resid_pre' and layer_b == 1 and site_b == 'resid_post'").value.item()
    assert cka == pytest.approx((first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second), abs=1e-4)
    assert len(table) == 2 + len(result.metrics) + 2 * len(result.attention) + len(result.cka) + 3 * len(result.readout)
