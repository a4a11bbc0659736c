import numpy as np
import pytest
from torch.nn.utils import prune

import sortinterp as si
from tests.probes.zoo import ZOO, hook_count

AGENT_PROBES = ["causal_tests", "failures", "certify"]
ANY_PROBES = ["capture", "attention_rows", "ablate", "logit_lens", "logit_attribution", "linear_probe"]


@pytest.mark.parametrize("name", ["evaluate", *AGENT_PROBES, *ANY_PROBES])
def test_a_users_hook_acts_in_a_probe_and_is_the_only_one_left(name):
    agent, calls = si.reference_agent(4), []
    agent.model.add_hook("blocks.0.attn.hook_z", lambda value, hook: calls.append(len(value)))
    getattr(si, name)(agent)
    assert (sum(calls) >= 23, hook_count(agent)) == (True, 1)


@pytest.mark.parametrize("name", ["evaluate", "circuits", *AGENT_PROBES, *ANY_PROBES])
def test_broken_weights_are_refused(name):
    agent = si.reference_agent(4)
    agent.model.blocks[0].attn.W_K.data[0, 0, 0] = np.nan
    with pytest.raises(ValueError, match="W_K"):
        getattr(si, name)(agent)


@pytest.mark.parametrize("name", ["evaluate", *AGENT_PROBES])
def test_nan_logits_are_not_a_choice(name):
    agent = si.reference_agent(4)
    agent.model.add_hook("blocks.0.hook_resid_post", lambda value, hook: value * np.nan)
    with pytest.raises(ValueError, match="output holds NaN"):
        getattr(si, name)(agent)


@pytest.mark.parametrize("name", AGENT_PROBES)
def test_a_sequence_model_does_not_pass_for_an_agent(name):
    with pytest.raises(ValueError, match=r"needs an agent.*Agent\.from_model"):
        getattr(si, name)(ZOO["bos"]()[0])


@pytest.mark.parametrize("probe", [si.circuits, si.low_rank])
def test_weights_that_torch_has_renamed_are_not_read_as_the_models(probe):
    agent = si.reference_agent(4)
    prune.l1_unstructured(agent.model.blocks[0].attn, "W_V", 0.9)
    with pytest.raises(ValueError, match=r"W_V is missing.*prune\.remove"):
        probe(agent)
