"""The probes of activations and weights on sorters with special tokens, generated answers and several targets."""

import numpy as np
import pandas as pd
import pytest
import torch

import sortinterp as si
from tests.probes.zoo import close
from tests.sorter_helpers import random_on

TASK = si.SequenceTask(length=3, vocab=4, autoregressive=True, bos=0, separator=1, first_token=2, min_length=2)
INPUTS = [[3, 0, 2], [1, 1, 0]]
TOKENS = [[0, 5, 2, 4, 1, 2, 4], [0, 3, 3, 2, 1, 2, 3]]  # BOS, the items, SEP, and the answer but for its last


def by_hand(sorter):
    with torch.no_grad():
        logits, cache = sorter.model.run_with_cache(torch.tensor(TOKENS))
    return logits[:, 4:, 2:], cache


def test_activations_are_those_of_teacher_forcing():
    sorter = random_on(TASK, normalization_type="LN")
    logits, cache = by_hand(sorter)
    close(si.capture(sorter, INPUTS, sites="mlp_post")["post", 1], cache["post", 1])
    close(si.capture(sorter, INPUTS, sites="k_input")["k_input", 1][:, :, 1], cache["resid_pre", 1])
    assert not sorter.model.cfg.use_split_qkv_input
    rows = si.attention_rows(sorter, INPUTS[0], layer=1, head=0)
    assert (rows.position.tolist(), rows.token.tolist()) == ([*range(-1, 6)], ["BOS", 3, 0, 2, "SEP", 0, 2])
    close(rows.pattern, cache["pattern", 1][0, 0, -1])
    lens, parts = si.logit_lens(sorter, INPUTS), si.logit_attribution(sorter, INPUTS)
    assert lens.position.unique().tolist() == [3, 4, 5]
    assert lens.attrs["tokens"] == parts.attrs["tokens"] == {-1: "BOS", 3: "SEP", 4: 0}
    close(lens.query("layer == 1 and site == 'resid_post'").logit, logits.ravel())
    close(parts.groupby(["input", "position", "output"]).logit.sum(), logits.ravel())
    entropy = si.attention_entropy(sorter, INPUTS).iloc[-1]
    close(entropy.entropy, torch.special.entr(cache["pattern", 1][:, 1, 4:]).sum(dim=-1).mean())
    close(entropy.uniform_entropy, np.log([5, 6, 7]).mean())


def test_the_weights_tables_give_the_logits_at_the_separator():
    sorter = random_on(TASK, n_layers=1, n_heads=1, attn_only=True)
    found, sources = si.circuits(sorter), {"token": ["BOS", 3, 0, 2, "SEP"], "position": [-1, 0, 1, 2, 3]}
    scores = sum(
        found.matrix("qk", part, query_part=query).loc[sources[query][-1], sources[part]].to_numpy()
        for part in sources
        for query in sources
    )
    values = sum(found.matrix("ov", part).loc[sources[part]].to_numpy() for part in sources)
    own = {"token": "SEP", "position": 3, "bias": "bias"}
    direct = [found.matrix("direct", part).loc[source] for part, source in own.items()]
    close(sum(direct) + np.exp(scores) @ values / np.exp(scores).sum(), by_hand(sorter)[0][0, 0])
    assert found.matrix("direct", "position").index.tolist() == [2, 3, 4, 5]  # with two items, SEP is at 2


def test_a_linear_probe_reads_the_position_asked_for_and_predicts_the_items():
    sorter = random_on(TASK)
    table = si.linear_probe(sorter, site="resid_pre", layer=0, at=1).query("target == 'token'")
    assert (table.position.tolist(), (table.accuracy == 1).tolist()) == ([0, 1, 2], [False, True, False])
    forced = si.linear_probe(sorter, site="q_input", layer=0, at=4, targets=min)
    assert (forced.target.item(), forced.accuracy.item(), forced.attrs["at"]) == ("min", 1, 4)


def test_a_targets_token_is_named_and_the_choice_of_target_counts():
    sorter = random_on(si.SequenceTask({"up": "sort", "back": "reverse"}, 3, 4, autoregressive=True))
    with pytest.warns(UserWarning, match="'up' is taken"):
        assert si.attention_rows(sorter, INPUTS[0], layer=0, head=0).token.tolist() == ["up", 3, 0, 2, 0, 2]
    back = si.attention_rows(sorter.for_target("back"), INPUTS[0], layer=0, head=0)
    assert back.token.tolist() == ["back", 3, 0, 2, 2, 0]
    assert si.circuits(sorter).matrix("ov").index.tolist() == ["up", "back", 0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:this model is near chance")
def test_evaluate_takes_a_sorters_task():
    sorter = random_on(TASK)
    assert si.evaluate(sorter.model, task=TASK) == si.evaluate(sorter)
    pd.testing.assert_frame_equal(si.evaluate_inputs(sorter.model, task=TASK), si.evaluate_inputs(sorter))
    with pytest.raises(TypeError, match="SwapTask"):
        si.evaluate(si.reference_agent(3), task=TASK)
    with pytest.raises(TypeError, match="SequenceTask"):
        si.evaluate(sorter, task=si.SwapTask(3))


def test_a_sorter_is_compressed_and_keeps_its_task(tmp_path):
    sorter = random_on(TASK)
    smaller = si.load(si.quantize(si.prune(sorter, 0.5, weights="mlp"), 2).save(tmp_path / "small"))
    matrix = smaller.network.weights()["blocks.0.mlp.W_in"]
    assert (smaller.task, len(np.unique(matrix)), (matrix == 0).mean() >= 0.5) == (TASK, 3, True)
    assert si.low_rank(sorter, ranks=99).token_accuracy.item() == si.evaluate(sorter).token_accuracy
