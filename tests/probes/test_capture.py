import pytest
import torch

import sortinterp as si
from tests.helpers import random_agent
from tests.probes.zoo import ZOO, close, run_plainly


@pytest.mark.parametrize("kind", ZOO)
def test_capture_in_chunks_is_run_with_cache(kind, monkeypatch):
    model, inputs, _ = ZOO[kind]()
    monkeypatch.setattr("sortinterp.probes.hooks.chunks", lambda *_: [slice(0, 1), slice(1, 2)])
    cache, expected = si.capture(model, inputs), run_plainly(model, inputs)[1]
    assert list(cache) == list(expected)
    for name in expected:
        torch.testing.assert_close(cache[name], expected[name])


def test_capture_keeps_the_sites_named_and_refuses_what_cannot_fit():
    agent = random_agent(8, 128)
    cache = si.capture(agent, si.permutations(8, samples=3), sites=["pattern", "hook_embed"])
    assert set(cache) == {"blocks.0.attn.hook_pattern", "hook_embed"}
    with pytest.raises(ValueError, match=r"40,319 inputs would take 0\.165 GB, and the limit is 0\.1 GB"):
        si.capture(agent, sites="z", max_gb=0.1)
    with pytest.raises(ValueError, match=r"would take 1\.\d+ GB"):
        si.capture(agent)
    with pytest.raises(ValueError, match=r"does not use blocks\.0\.attn\.hook_result"):
        si.capture(agent, range(8), sites="blocks.0.attn.hook_result")


@pytest.mark.parametrize("kind", ZOO)
def test_attention_rows_are_the_models_own(kind):
    model, inputs, _ = ZOO[kind]()
    table, cache = si.attention_rows(model, inputs), run_plainly(model, inputs)[1]
    for column, site in [("score", "attn_scores"), ("pattern", "pattern")]:
        close(table[column], cache.stack_activation(site)[:, :, :, -1].transpose(0, 1).ravel())
    assert table.query("input == 1 and layer == 0 and head == 0 and position >= 0").token.tolist() == inputs[1]


def test_attention_rows_of_one_head_with_bos():
    model, inputs, _ = ZOO["bos"]()
    table = si.attention_rows(model, inputs[0], layer=1, head=0)
    assert (table.position.tolist(), table.token.tolist()) == ([-1, 0, 1, 2], ["BOS", "a", "b", "d"])
    close(table.pattern, run_plainly(model, inputs)[1]["pattern", 1][0, 0, -1])


def test_a_table_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"20,000,000 rows would take 1\.12 GB"):
        si.attention_rows(random_agent(10, n_heads=20))
