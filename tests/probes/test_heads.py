import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sortinterp as si
from sortinterp.models.agent import Agent
from sortinterp.models.configs import agent_architecture
from sortinterp.models.network import Network
from sortinterp.papers.extensions.measures import division
from tests.helpers import random_agent
from tests.probes.zoo import agent_with_bos, hook_count, run_plainly, unfoldable
from tests.sorter_helpers import random_on, trained_sorter


def two_heads(first, second):
    """The hand-built agent of length 5, with its head split in two. Each part serves the swaps marked for it."""
    weights = si.reference_agent(5).network.weights()
    for name in [name for name in weights if ".attn." in name and not name.endswith("b_O")]:
        weights[name] = weights[name].repeat(2, axis=0)
    unembed = weights["unembed.W_U"]
    for head, swaps in enumerate([first, second]):
        weights["blocks.0.attn.W_O"][head] @= unembed * np.float32(swaps) @ np.linalg.pinv(unembed)
    return Agent(Network(agent_architecture(5, 6, n_heads=2), weights))


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 3), st.booleans())
def test_folded_and_hooked_tables_agree(seed, heads, by_swap):
    agent = random_agent(4, seed=seed, scale=2.0, n_heads=heads, d_head=3)
    pd.testing.assert_frame_equal(*(si.ablate_heads(each, by_swap=by_swap) for each in (agent, unfoldable(agent))))


def test_each_row_equals_a_run_with_transformer_lenss_own_hooks():
    agent, inputs = agent_with_bos(), si.permutations(4)
    logits, cache = run_plainly(agent, inputs)
    heads = [(layer, head) for layer in range(2) for head in range(2)]

    def choices(removed):
        def averaged(z, hook):
            for head in (head for layer, head in removed if layer == hook.layer()):
                z[:, :, head] = cache[hook.name][:, :, head].mean(dim=0)

        with torch.no_grad(), agent.model.hooks([(lambda name: name.endswith("hook_z"), averaged)]):
            return run_plainly(agent, inputs)[0][:, 0].argmax(dim=1).numpy()

    def accuracy(actions):
        return np.mean([row[action] > row[action + 1] for row, action in zip(inputs, actions, strict=True)])

    table = si.ablate_heads(agent).set_index(["layer", "head"])
    assert table.accuracy_without.nunique() > 1
    for head in heads:
        without, alone = choices([head]), choices(set(heads) - {head})
        expected = [23, accuracy(choices([])), accuracy(without), accuracy(alone), accuracy(choices(heads))]
        assert table.loc[head].tolist() == pytest.approx(
            [*expected, (without != logits[:, 0].argmax(1).numpy()).mean()]
        )
    assert hook_count(agent) == 0


def test_copies_and_an_idle_head_show_no_division_and_specialists_do():
    copies, idle = two_heads([0.5] * 4, [0.5] * 4), two_heads([1] * 4, [0] * 4)
    assert si.ablate_heads(copies).accuracy_alone.min() > 0.95
    assert si.ablate_heads(idle).changed.gt(0).tolist() == [True, False]
    assert [division(si.ablate_heads(each, by_swap=True)) for each in (copies, idle)] == [0, 0]

    table = si.ablate_heads(two_heads([1, 1, 0, 0], [0, 0, 1, 1]), by_swap=True)
    assert table.accuracy.eq(1).all()
    assert table.changed.gt(0.5).tolist() == [True, True, False, False, False, False, True, True]
    assert division(table) > 0.3


def test_the_swaps_add_up_to_the_whole():
    agent = random_agent(5, scale=2.0, n_heads=3)
    whole, parts = si.ablate_heads(agent), si.ablate_heads(agent, by_swap=True)
    assert whole.accuracy.tolist() == [si.evaluate(agent).accuracy] * 3
    for column in ("accuracy_without", "accuracy_alone", "changed"):
        assert (parts[column] * parts.inputs).groupby(parts["head"]).sum().tolist() == pytest.approx(
            whole[column] * 119
        )


def test_a_single_sequence_is_not_its_own_mean():
    table = si.ablate_heads(si.reference_agent(3), [[10, 30, 20]], by_swap=True)
    assert table.inputs.tolist() == [0, 1]
    assert table.changed.isna().tolist() == [True, False]
    assert sum(si.ablate_heads(si.reference_agent(3), each).changed[0] for each in si.permutations(3)) >= 2


@pytest.mark.parametrize("by_swap", [False, True])
def test_the_view_draws_the_table(by_swap):
    table = si.ablate_heads(random_agent(4, scale=2.0, n_heads=2), by_swap=by_swap)
    without, alone, changed = (np.array(trace.z, float) for trace in si.views.ablate_heads(table).data)
    np.testing.assert_allclose(without[:2].ravel(), table.accuracy_without)
    np.testing.assert_allclose(changed.ravel(), table.changed)
    np.testing.assert_allclose(alone[:2].ravel(), table.accuracy_alone)
    np.testing.assert_allclose(alone[2:], table.query("head == 0")[["accuracy", "accuracy_no_heads"]].T)


@pytest.mark.parametrize("fields", [{"target": "reverse"}, {"autoregressive": True, "separator": True}])
def test_a_sorters_rows_equal_runs_with_transformer_lenss_own_hooks(fields):
    task = si.SequenceTask(length=2, vocab=4, bos=0, first_token=1, **fields)
    sorter, inputs = random_on(task, seed=1), task.every_input()
    sorter.model.unembed.b_U.data[[0, task.separator or 0]] = -100  # so that some answers are right
    sorter.model.W_U.data *= 5
    tokens, answers = torch.tensor(task.tokens(inputs))[:, : task.n_positions], task.answers(inputs) + 1
    cache, heads = sorter.model.run_with_cache(tokens)[1], [(layer, head) for layer in range(2) for head in range(2)]

    def choices(removed):
        def averaged(z, hook):
            for head in (head for layer, head in removed if layer == hook.layer()):
                z[:, :, head] = cache[hook.name][:, :, head].mean(dim=0)

        with torch.no_grad(), sorter.model.hooks([(lambda name: name.endswith("hook_z"), averaged)]):
            return sorter.model(tokens)[:, -2:].argmax(dim=-1).numpy()

    whole, parts = (si.ablate_heads(sorter, by_position=each).set_index(["layer", "head"]) for each in (False, True))
    assert whole.accuracy.iloc[0] == si.evaluate(sorter).sequence_accuracy
    assert whole.token_accuracy_without.nunique() > 1
    assert set(parts.position) == set(si.logit_lens(sorter, [0, 1]).position)
    for head in heads:
        cases = {"": [], "_without": [head], "_alone": set(heads) - {head}, "_no_heads": heads}
        for suffix, removed in cases.items():
            right = choices(removed) == answers
            assert whole.loc[head, "accuracy" + suffix] == right.all(axis=1).mean()
            assert whole.loc[head, "token_accuracy" + suffix] == right.mean()
            assert parts.loc[head, "accuracy" + suffix].tolist() == right.mean(axis=0).tolist()
        assert parts.loc[head, "changed"].tolist() == (choices([head]) != choices([])).mean(axis=0).tolist()
    assert hook_count(sorter) == 0


def test_a_compiled_sort_needs_every_head_but_its_unused_one():
    table = si.ablate_heads(si.rasp.compile(si.rasp.sort(), "abcd", 3))
    assert table.accuracy.eq(1).all()
    assert table.changed.gt(0).tolist() == [True, True, True, False]


def test_one_sequence_of_a_sorter_is_not_its_own_mean_and_the_wrong_split_is_refused():
    sorter = trained_sorter()
    assert si.ablate_heads(sorter, [4, 0, 0, 0])[["accuracy", "accuracy_no_heads"]].iloc[0].tolist() == [1, 0]
    for model, split in [(sorter, "by_swap"), (si.reference_agent(3), "by_position")]:
        with pytest.raises(ValueError, match="Use the other"):
            si.ablate_heads(model, **{split: True})
