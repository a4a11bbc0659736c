"""The scores, entropy, sparsity and low-rank probes, and the general probes on a sorter."""

import itertools
import json
import math
import warnings

import numpy as np
import pytest
import torch

import sortinterp as si
from sortinterp.probes.sorter_scores import SorterScores
from tests.helpers import random_agent
from tests.sorter_helpers import random_on, random_sorter, trained_sorter

EVERY_INPUT = list(itertools.product(range(5), repeat=4))
PAIR = [[3, 1, 4, 1], [0, 2, 2, 4]]


def test_scores_equal_a_count_by_hand():
    sorter = trained_sorter().snapshots[50]
    outputs = sorter.model(torch.tensor(EVERY_INPUT)).argmax(dim=-1).tolist()
    right = [output == sorted(sequence) for sequence, output in zip(EVERY_INPUT, outputs, strict=True)]
    unique = [is_right for sequence, is_right in zip(EVERY_INPUT, right, strict=True) if len(set(sequence)) == 4]
    scores, rows = si.evaluate(sorter), si.evaluate_inputs(sorter)
    assert 0 < scores.sequence_accuracy == np.mean(right) < 1
    assert (scores.unique_accuracy, scores.wrong, scores.exhaustive) == (np.mean(unique), right.count(False), True)
    assert (rows.sequence.tolist(), rows.correct.tolist()) == (EVERY_INPUT, right)
    assert list(map(list, rows.output)) == outputs
    assert rows.token_accuracy.mean() == scores.token_accuracy
    assert json.loads(json.dumps(scores.to_dict())) == si.evaluate(sorter.model, task=sorter.task).to_dict()


@pytest.mark.parametrize(("program", "vocab"), [(si.rasp.sort, [7, -1, 2.5]), (si.rasp.sort_unique, range(4))])
def test_a_compiled_sort_is_perfect(program, vocab):
    scores = si.evaluate(si.rasp.compile(program(), vocab=vocab, max_length=3))
    assert (scores.sequence_accuracy, scores.unique_accuracy, scores.exhaustive) == (1, 1, True)
    assert "Wrong on 0 of all" in scores._repr_html_()


def test_a_compiled_reversal_sorts_only_what_descends():
    reversal = si.rasp.compile(si.rasp.reverse(), vocab=["b", "a", "c"], max_length=3)
    with pytest.warns(UserWarning, match="scored as a sort, but its output 'reverse' seems to be none"):
        scores = si.evaluate(reversal)
    assert (scores.sequence_accuracy, scores.contains_all_inputs, scores.unique_accuracy) == (10 / 27, 1, 1 / 6)
    assert si.evaluate(reversal, task=si.SequenceTask("reverse", 3, 3, values="abc")).sequence_accuracy == 1


def test_a_compiled_swap_policy_is_not_silently_scored_as_a_sort_but_a_sort_of_any_name_is():
    for probe in (si.evaluate, si.evaluate_inputs, si.ablate_heads):
        with pytest.warns(UserWarning, match=r"Agent\.from_model"):
            probe(si.rasp.compile(si.rasp.first_descent(), range(4), 4))
        with warnings.catch_warnings(action="error", category=UserWarning):
            probe(si.rasp.compile(si.rasp.sort().named("mine"), range(3), 4))


def test_each_target_and_length_has_the_scores_of_a_count_by_hand():
    task = si.SequenceTask({"up": "sort", "back": "reverse"}, 3, 3, min_length=2)
    sorter = random_on(task)
    scores, counted = si.evaluate(sorter), []
    table = scores.to_frame().query("metric == 'token_accuracy'").set_index(["target", "length"])
    for (name, token, answer), length in itertools.product([("up", 3, np.sort), ("back", 4, np.fliplr)], [2, 3]):
        inputs = np.array(list(np.ndindex(*[3] * length)))
        outputs = sorter.model(torch.tensor(np.insert(inputs, 0, token, axis=1)))[:, 1:].argmax(dim=-1).numpy()
        counted.append((outputs == answer(inputs)).mean(axis=1))
        assert table.loc[(name, length), ["value", "n_inputs"]].tolist() == pytest.approx(
            [counted[-1].mean(), 3**length]
        )
    assert (scores.token_accuracy, scores.n_inputs) == pytest.approx((np.mean([each.mean() for each in counted]), 72))
    rows = si.evaluate_inputs(sorter)
    assert rows.token_accuracy.tolist() == np.concatenate(counted).tolist()
    assert rows.target.tolist() == ["up"] * 36 + ["back"] * 36


def test_the_null_is_the_best_of_all_constant_answers():
    inputs = np.sort(EVERY_INPUT)
    best = max((inputs == constant).mean() for constant in EVERY_INPUT)
    scores = si.evaluate(random_sorter())
    assert scores.token_accuracy_null == pytest.approx(best)
    header, row = (line.split() for line in repr(scores).splitlines()[1:3])
    assert (header[2], row[0], row[2]) == ("baseline", "token_accuracy", f"{best:.3g}")


def test_a_numerical_output_cannot_be_scored():
    with pytest.raises(ValueError, match="cannot be scored as a sort"):
        si.evaluate(si.rasp.compile(si.rasp.frac_prevs(si.rasp.tokens == 1), vocab=range(2), max_length=3))


def test_a_near_miss_does_not_show_as_perfect():
    assert "0.99999" in repr(SorterScores(0.99999, 0.9999, 0.99999, 0.99999, None, 1, 10_000, False))


def test_entropy_equals_that_of_the_cached_patterns():
    sorter = random_sorter(n_heads=2)
    cache = sorter.model.run_with_cache(torch.tensor(PAIR))[1]
    expected = [torch.distributions.Categorical(cache["pattern", layer]).entropy().mean((0, 2)) for layer in range(2)]
    table = si.attention_entropy(sorter, PAIR)
    np.testing.assert_allclose(table.entropy, torch.cat(expected), rtol=1e-5)
    assert table[["layer", "head"]].to_numpy().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize(("direction", "entropy"), [("bidirectional", math.log(4)), ("causal", math.log(24) / 4)])
def test_uniform_attention_has_uniformity_one(direction, entropy):
    sorter = random_sorter(attention_dir=direction)
    sorter.model.add_hook("blocks.0.attn.hook_q", lambda value, hook: 0 * value)
    first = si.attention_entropy(sorter).iloc[0]
    assert (first.entropy, first.uniformity) == pytest.approx((entropy, 1))


def test_rescaling_the_stream_changes_its_size_and_not_its_sparsity():
    sorter = random_sorter()
    before, logits = si.residual_sparsity(sorter), sorter.logits(PAIR)
    for name, parameter in sorter.model.named_parameters():
        writes, reads = name.endswith(("_E", "_pos", "_O", "_out")), name.endswith(("W_Q", "W_K", "W_V", "W_in", "W_U"))
        parameter.data *= 0.1 if writes else 10 if reads else 1
    after = si.residual_sparsity(sorter)
    np.testing.assert_allclose(sorter.logits(PAIR), logits, atol=1e-4)
    np.testing.assert_allclose(after.residual_size, before.residual_size / 10, rtol=1e-4)
    np.testing.assert_allclose(after.sparsity, before.sparsity, rtol=1e-4)


def test_low_rank_equals_truncation_by_numpy_and_restores_the_model():
    sorter, by_hand = trained_sorter(), trained_sorter()
    before, kept, total = sorter.network.weights(), 0, 0
    for name, parameter in by_hand.model.named_parameters():
        if "mlp.W_" in name:
            left, values, right = np.linalg.svd(before[name], full_matrices=False)
            parameter.data = torch.tensor(left[:, :2] * values[:2] @ right[:2])
            kept, total = kept + (values[:2] ** 2).sum(), total + (values**2).sum()
    cut, whole = si.low_rank(sorter, ranks=[16, 2], weights="mlp").itertuples()
    assert cut.token_accuracy == si.evaluate(by_hand).token_accuracy < whole.token_accuracy
    assert (cut.energy, whole.energy) == pytest.approx((kept / total, 1))
    with pytest.raises(ValueError, match="too long for this model's context"):
        si.low_rank(sorter, [1, 2, 3, 4, 0], ranks=1)
    np.testing.assert_equal(sorter.network.weights(), before)


def test_low_rank_serves_agents():
    agent = random_agent(length=4)
    table = si.low_rank(agent)
    assert table["rank"].tolist() == [1, 2, 3, 4, 6, 8]
    assert table.accuracy.iloc[-1] == si.evaluate(agent).accuracy
    with pytest.raises(ValueError, match="no mlp weights"):
        si.low_rank(agent, weights="mlp")


def test_the_lens_and_attribution_end_at_a_sorters_logits():
    sorter = random_sorter()
    logits = sorter.logits(PAIR).ravel()
    lens = si.logit_lens(sorter, PAIR).query("layer == 1 and site == 'resid_post'")
    np.testing.assert_allclose(lens.logit, logits, atol=1e-5)
    parts = si.logit_attribution(sorter, PAIR).groupby(["input", "position", "output"]).logit.sum()
    np.testing.assert_allclose(parts, logits, atol=1e-5)


def test_an_intervention_reaches_a_sorters_output():
    sorter = trained_sorter()
    with si.intervene(sorter, site="resid_pre", layer=0, values=si.capture(sorter, PAIR[1])):
        assert sorter(PAIR[0]) == sorted(PAIR[1])
    assert sorter(PAIR[0]) == sorted(PAIR[0])


def test_a_sorters_circuits_are_the_products_of_its_weights():
    sorter = random_sorter()
    weights = {name.removeprefix("blocks.1.attn."): array for name, array in sorter.network.weights().items()}
    expected = weights["embed.W_E"][:5] @ weights["W_V"][0] @ weights["W_O"][0] @ weights["unembed.W_U"]
    np.testing.assert_allclose(si.circuits(sorter).matrix("ov", layer=1), expected, atol=1e-5)
