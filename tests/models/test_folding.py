import numpy as np
import pytest
import torch

import sortinterp as si
from sortinterp.models.folding import fold, folding_obstacle, shortcut, softmax
from tests.helpers import random_agent


@pytest.mark.parametrize("length", [2, 6, 16])
@pytest.mark.parametrize("fields", [{}, {"d_head": 3}, {"n_heads": 3, "d_head": 11}, {"scale": 5.0}])
def test_folded_tables_give_the_models_logits_and_pattern(length, fields):
    agent = random_agent(length, **fields)
    tokens = si.permutations(length, samples=40)
    folded = fold(agent)
    logits, cache = agent.model.double().run_with_cache(torch.tensor(tokens))
    np.testing.assert_allclose(folded.logits(tokens), logits[:, -1].detach(), atol=1e-6 * logits.abs().max().item())
    np.testing.assert_allclose(softmax(folded.scores(tokens)), cache["pattern", 0][:, :, -1], atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n_layers": 2}, "2 layers"),
        ({"d_mlp": 4}, "MLP"),
        ({"normalization_type": "LN"}, "norm"),
        ({"options": {"use_attn_scale": False}}, "use_attn_scale"),
        ({"options": {"positional_embedding_type": "rotary"}}, "positional_embedding_type"),
    ],
)
def test_other_architectures_are_refused_and_run_through_the_model(fields, reason):
    agent = random_agent(**fields)
    tokens = si.permutations(5)
    np.testing.assert_allclose(agent.logits(tokens), agent.model(torch.tensor(tokens))[:, -1].detach(), atol=1e-6)
    with pytest.raises(ValueError, match=reason):
        fold(agent)


@pytest.mark.parametrize(
    "fields",
    [{}, {"d_model": 1}, {"d_model": 40, "n_heads": 2, "d_head": 3}, {"task": si.SwapTask(5, "any", hidden=0.1)}],
    ids=str,
)
def test_the_shortcut_with_a_norm_gives_the_models_logits_and_scores(fields):
    agent = random_agent(normalization_type="LN", **fields)
    tokens, tables = np.random.default_rng(0).integers(agent.task.n_tokens, size=(40, 5)), shortcut(agent)
    logits, cache = agent.model.double().run_with_cache(torch.tensor(tokens))
    np.testing.assert_allclose(tables.logits(tokens), logits[:, -1].detach(), atol=1e-5)
    np.testing.assert_allclose(tables.scores(tokens), cache["attn_scores", 0][:, :, -1], atol=1e-5)


def test_an_agent_with_a_norm_scores_the_same_through_hooks_and_has_no_votes():
    agent = random_agent(normalization_type="LN")
    quick = si.evaluate(agent).to_dict()
    with agent.model.hooks([("ln_final.hook_scale", lambda value, hook: value)]):
        assert shortcut(agent) is None
        assert si.evaluate(agent).to_dict() == pytest.approx(quick)
    assert quick["vote_order"] is None
    assert shortcut(agent) is not None
    agent.model.ln_final.eps = 1.0
    assert shortcut(agent) is None


def test_hooks_and_replaced_parts_stop_folding_until_they_are_gone():
    agent = random_agent()
    assert folding_obstacle(agent) is None
    with agent.model.hooks([("hook_embed", lambda value, hook: value * 0)]):
        assert "hook_embed" in folding_obstacle(agent)
    handle = agent.model.unembed.register_forward_hook(lambda *_: None)
    assert "unembed" in folding_obstacle(agent)
    handle.remove()
    assert folding_obstacle(agent) is None
    agent.model.hook_embed = torch.nn.Tanh()
    assert "hook_embed" in folding_obstacle(agent)
