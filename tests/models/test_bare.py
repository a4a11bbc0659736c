"""A bare HookedTransformer is refused, or read with a warning that names the reading."""

import warnings

import numpy as np
import pytest
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import sortinterp as si


def bare(**fields):
    shape = {"n_layers": 1, "d_model": 32, "d_head": 16, "attn_only": True, "device": "cpu"}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return HookedTransformer(HookedTransformerConfig(**shape | fields))


@pytest.mark.parametrize("d_vocab_out", [51, 52])
def test_a_model_that_reads_items_a_separator_and_its_answer_is_refused(d_vocab_out):
    model = bare(n_ctx=21, d_vocab=52, d_vocab_out=d_vocab_out)
    for call in (si.evaluate, si.evaluate_inputs, lambda model: si.compare(model, model)):
        with pytest.raises(ValueError, match=r"causal.*Sorter.from_model"):
            call(model)


def test_such_a_model_is_not_scored_as_an_agent_even_with_an_agents_very_shape():
    model = bare(n_ctx=5, d_vocab=5, d_vocab_out=4)
    items = np.array([[a, b] for a in range(4) for b in range(4)])
    tokens = torch.tensor(np.hstack([items, np.full((16, 1), 4), np.sort(items)]))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens)[:, 2:4].flatten(0, 1), tokens[:, 3:].flatten()).backward()
        optimiser.step()
    for call in (si.evaluate, si.certify):
        with pytest.raises(ValueError, match="after a separator"):
            call(model)


@pytest.mark.parametrize(
    ("fields", "reading"),
    [
        ({"n_ctx": 11, "d_vocab": 12, "d_vocab_out": 10}, "read as sorting 11 items from 0 to 9"),
        ({"n_ctx": 5, "d_vocab": 5, "d_vocab_out": 4}, "read as an agent that sorts 5 items.*BOS"),
    ],
)
def test_a_shape_with_two_readings_draws_one_warning_at_the_users_line(fields, reading):
    with pytest.warns(UserWarning, match=f"{reading}.*Sorter.from_model") as caught:
        si.evaluate(bare(attention_dir="bidirectional", **fields), [0] * 11 if fields["n_ctx"] > 5 else None)
    assert [each.filename for each in caught if "bare model" in str(each.message)] == [__file__]


def test_a_model_of_agent_config_is_read_on_its_own_task_without_a_warning():
    for task in (si.SwapTask(4), si.SwapTask(4, "prefix"), si.SwapTask(4, "any", hidden=0.1)):
        with torch.random.fork_rng():
            model = HookedTransformer(si.agent_config(task=task))
        with warnings.catch_warnings(action="error"):
            assert si.Agent.from_model(model).task == task
            assert si.explain(model).model.task == task


@pytest.mark.filterwarnings("ignore::sortinterp.models.sorter.AtChanceWarning")
@pytest.mark.parametrize("fields", [{"target": "reverse"}, {"bos": True}, {"autoregressive": True}])
def test_a_model_of_sorter_config_is_read_on_its_own_task(fields):
    task = si.SequenceTask(length=3, vocab=3, **fields)  # with BOS, its shape is an agent's
    with torch.random.fork_rng():
        model = HookedTransformer(si.sorter_config(task=task, n_layers=1, d_model=8))
    assert si.evaluate(model) == si.evaluate(si.Sorter.from_model(model, task=task))
    with pytest.raises(TypeError, match="was made for SequenceTask"):
        si.certify(model)
