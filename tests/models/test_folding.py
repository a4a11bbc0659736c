import numpy as np
import pytest
import torch

import sortinterp as si
from sortinterp.models.folding import fold, folding_obstacle, softmax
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
