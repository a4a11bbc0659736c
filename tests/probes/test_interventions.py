import numpy as np
import pytest
import torch

import sortinterp as si
from tests.probes.zoo import IDS, ZOO, bare, close, hook_count, run_plainly


@pytest.mark.parametrize("kind", ZOO)
def test_all_of_the_first_residual_gives_exactly_the_other_runs_logits(kind):
    model, clean, corrupted = ZOO[kind]()
    expected, cache = run_plainly(model, corrupted)
    for values in (cache, cache["resid_pre", 0], cache["resid_pre", 0].numpy()):
        with si.intervene(model, site="resid_pre", values=values):
            assert torch.equal(run_plainly(model, clean)[0], expected)
    assert hook_count(model) == 0


@pytest.mark.parametrize(("site", "part"), [("pattern", np.s_[:, 1, [3, 0]]), ("z", np.s_[:, [3, 0], 1])])
def test_only_the_selected_part_changes_and_bos_is_minus_one(site, part):
    model, clean, corrupted = ZOO["bos"]()
    expected, other = (run_plainly(model, each)[1][site, 1].clone() for each in (clean, corrupted))
    expected[part] = other[part]
    for values in (other, other[part], lambda selected: other[part]):
        with si.intervene(model, site=site, layer=1, positions=(2, -1), heads=np.int64(1), values=values):
            assert torch.equal(si.capture(model, clean)[site, 1], expected)


def test_interventions_nest_after_the_users_hooks_and_end_with_an_error():
    model = bare()
    model.add_hook("blocks.0.hook_mlp_out", lambda value, hook: value * 0 + 1)
    with si.intervene(model, site="mlp_out", values=lambda x: x + 2):
        with si.intervene(model, site="mlp_out", positions=range(2), values=7):
            close(si.capture(model, IDS[0])["mlp_out", 0][0, :, 0], [7, 7, 3, 3, 3])
        with pytest.raises(KeyError), si.intervene(model, site="q", values=lambda x: {}[0]):
            si.logit_lens(model, IDS[0])
        assert hook_count(model) == 2
    assert hook_count(model) == 1


def test_scores_keep_their_mask():
    model = bare()
    with si.intervene(model, site="attn_scores", values=0):
        close(si.capture(model, IDS[0])["pattern", 0][0, 0, 1], [0.5, 0.5, 0, 0, 0])


def test_gradients_reach_the_values():
    model, values = bare(), torch.zeros(8, requires_grad=True)
    with si.intervene(model, site="resid_post", layer=1, positions=4, values=values):
        model(torch.tensor(IDS[0][:1]))[0, 4, 2].backward()
    close(values.grad, model.W_U[:, 2].detach())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": [1, 0]}, r"shape \(2,\).*\(1, 1, 4, 4\)"),
        ({"values": np.nan}, "NaN"),
        ({"values": None}, "None"),
        ({"values": np.inf}, "infinity"),
        ({"values": "uniform"}, "must be numbers"),
        ({"layer": 1}, "layer must be"),
        ({"positions": 4}, "from 0 to 3"),
        ({"heads": [1]}, "heads must be"),
        ({"site": "attn_out", "heads": 0}, "has no heads"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_hook(arguments, message):
    agent = si.reference_agent(4)
    with pytest.raises(ValueError, match=message), si.intervene(agent, **{"site": "pattern", "values": 0} | arguments):
        agent.act([1, 0, 2, 3])
    assert hook_count(agent) == 0


def test_neurons_and_a_heads_input_are_sites():
    model = bare()
    expected = run_plainly(model, IDS[0])[1]
    expected["post", 0][:, 1, [4, 2]] = torch.tensor([7.0, 8.0])
    with si.intervene(model, site="mlp_post", positions=1, neurons=[4, 2], values=[7, 8]):
        assert torch.equal(run_plainly(model, IDS[0])[1]["post", 0], expected["post", 0])
    with si.intervene(model, site="k_input", heads=1, values=0):
        cache = run_plainly(model, IDS[0])[1]
    close(cache["k", 0][:, :, 1], model.b_K[0, 1].detach().expand(2, 5, -1))
    close(cache["k", 0][:, :, 0], expected["k", 0][:, :, 0])
    close(cache["q", 0], expected["q", 0])
    assert not model.cfg.use_split_qkv_input
