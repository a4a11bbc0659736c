import dataclasses
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sortinterp.models.architecture import Architecture
from sortinterp.models.network import Network
from sortinterp.models.stacked import FlatWeights, forward_for, lean_forward, module_forward
from tests.helpers import random_network
from tests.sorter_helpers import TINY

TOKENS = torch.tensor([[0, 2, 2, 1], [3, 1, 0, 0], [1, 1, 1, 1]])

architectures = st.builds(
    Architecture,
    n_layers=st.integers(1, 3),
    n_heads=st.integers(1, 3),
    d_model=st.integers(1, 6),
    d_head=st.integers(1, 6),
    n_ctx=st.integers(4, 5),
    d_vocab=st.just(4),
    d_vocab_out=st.integers(2, 4),
    d_mlp=st.sampled_from([None, 5]),
    attention_dir=st.sampled_from(["causal", "bidirectional"]),
    normalization_type=st.sampled_from([None, "LN"]),
)


def in_float64(architecture, seed):
    weights = random_network(architecture, seed).weights()
    return Network(architecture, {name: array.astype(np.float64) for name, array in weights.items()})


def objective(logits, residuals):
    return logits.sin().sum() + sum(residual.abs().sum() for residual in residuals)


def assert_matches_the_real_models(forward, networks):
    layout = FlatWeights(networks[0].weights())
    flat = torch.stack([layout.flatten(network.weights()) for network in networks]).requires_grad_()
    result = forward(layout.split(flat), TOKENS)
    gradients = layout.split(torch.autograd.grad(objective(*result), flat)[0])
    for copy, network in enumerate(networks):
        residuals = []
        hook = (lambda name: name.endswith("resid_post"), lambda value, hook, seen=residuals: seen.append(value))
        logits = network.module.run_with_hooks(TOKENS, fwd_hooks=[hook])
        objective(logits, residuals).backward()
        torch.testing.assert_close(result.logits[copy], logits)
        torch.testing.assert_close([each[copy] for each in result.residuals], residuals)
        for name, parameter in network.module.named_parameters():
            torch.testing.assert_close(gradients[name][copy], parameter.grad)


@given(architectures)
def test_the_lean_pass_has_the_outputs_and_gradients_of_hooked_transformer(architecture):
    networks = [in_float64(architecture, seed) for seed in range(2)]
    assert_matches_the_real_models(functools.partial(lean_forward, architecture), networks)


@pytest.mark.parametrize("fields", [{"normalization_type": "LN"}, {"act_fn": "gelu"}, {"n_heads": 8, "d_head": 2}])
def test_other_architectures_run_through_the_real_model(fields):
    networks = [in_float64(dataclasses.replace(TINY, **fields), seed) for seed in range(2)]
    forward = forward_for(networks[0])
    assert forward.func is module_forward
    assert_matches_the_real_models(forward, networks)
    assert networks[0].alteration() is None


def test_a_hook_of_the_user_acts():
    network = in_float64(TINY, 0)
    assert forward_for(network).func is lean_forward
    network.module.add_hook("blocks.0.hook_resid_post", lambda value, hook: value * 0.5)
    assert_matches_the_real_models(forward_for(network), [network])
