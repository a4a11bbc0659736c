import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from sortinterp.explanations import experiments, subspaces
from sortinterp.explanations.algorithms import algorithms
from sortinterp.explanations.explanation import run_source
from sortinterp.explanations.sorters import explain_by_subspaces
from sortinterp.models.adapter import Adapter
from sortinterp.models.sorter import sorter_architecture
from tests.helpers import run_alone
from tests.sizes import sized

rasp = si.rasp


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(experiments, "_PAIRS", 300)
    monkeypatch.setattr(subspaces, "STEPS", 0)


def successor_model(length=4, vocab=8):
    """One head that attends to the least item above the last output, and copies it. The separator is below all."""
    task = si.SequenceTask(length=length, vocab=vocab, unique=True, autoregressive=True, separator=vocab)
    config = si.sorter_config(task=task, n_layers=1, d_model=2 * vocab + 2, attn_only=True)
    model = si.train_sorter(config, steps=0).model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    attention, tokens, values, is_late = model.blocks[0].attn, vocab + 1, torch.arange(vocab), vocab + 1
    model.embed.W_E[:tokens, :tokens] = torch.eye(tokens)
    model.pos_embed.W_pos[length:, is_late] = 1
    last = torch.cat([values, torch.tensor([-1])])[:, None]
    attention.W_Q[0, :tokens, :vocab] = torch.where(values > last, -values, -2 * vocab) * 50.0
    attention.b_Q[0, is_late] = -200.0 * vocab
    attention.W_K[0] = attention.W_V[0] = torch.eye(config.d_model)
    attention.W_O[0, :vocab, -vocab:] = model.unembed.W_U[-vocab:, :vocab] = 3 * torch.eye(vocab)
    return si.Sorter.from_model(model, task=task)


@given(st.lists(st.integers(0, 5), min_size=2, max_size=8))
def test_every_algorithm_and_the_counting_sort_sort(items):
    task = si.SequenceTask(length=8, vocab=6, autoregressive=True)
    for algorithm in algorithms(Adapter.for_sorter(task, sorter_architecture(8, 6))):
        assert run_source(algorithm.source, np.array([items])) == [sorted(items)]
    assert rasp.counting_sort(range(6))(items) == sorted(items)


def test_the_counting_sort_compiles_and_refuses_other_values():
    model = rasp.compile(rasp.counting_sort("cab"), "abc", 4)
    inputs = list(map(list, itertools.product("abc", repeat=4)))
    assert model(inputs) == list(map(sorted, inputs))
    with pytest.raises(ValueError, match="not in the counting sort's vocab"):
        rasp.counting_sort("abc")("abd")
    with pytest.raises(ValueError, match="two values or more"):
        rasp.counting_sort([1])


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: rasp.compile(rasp.sort(), "abcde", 4), ("rank", 0, "resid_mid", 2)),
        pytest.param(
            lambda: rasp.compile(rasp.counting_sort(range(3)), range(3), 5),
            ("count", 0, "resid_mid", 2),
            marks=pytest.mark.slow,
        ),
        pytest.param(successor_model, ("successor", 0, "resid_pre", 6), marks=pytest.mark.slow),
    ],
    ids=["rank", "count", "successor"],
)
def test_a_known_algorithm_is_named_with_its_place(make, expected):
    found = explain_by_subspaces(make())
    (row,) = found.ladder[found.ladder.fits].itertuples()
    assert (found.best, row.layer, row.site, row.dims) == expected
    assert row.interchange > 0.9 > 0.3 > row.interchange_null
    assert found.failures.empty
    page = si.views.explanation(found).html()
    assert all(words in page for words in (found.best, "def variable(x)", "Every test"))
    assert si.views.ladder(found).data[0].y.tolist() == found.tests.query("name == 'count'").interchange.tolist()


@pytest.mark.usefixtures("small")
def test_counts_are_not_found_where_the_stream_is_already_the_logits():
    """One head averages two values, and the logits are linear in that mean: no layer reads any counts."""
    sorter = si.train_sorter(si.sorter_config(3, 2, n_layers=1, d_model=8, attn_only=True), steps=0)
    model = sorter.model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.embed.W_E[1, 0] = model.blocks[0].attn.W_V[0, 0, 0] = model.unembed.W_U[1, 1] = 1
    model.blocks[0].attn.W_O[0, 0, 1] = 3
    model.pos_embed.W_pos[:, 1] = torch.tensor([-2.5, -1.5, -0.5])
    found = explain_by_subspaces(sorter)
    assert found.failures.empty
    last = found.tests.query("name == 'count'").iloc[-1]
    assert (found.best, last.holds) == (None, "answer")


@pytest.mark.usefixtures("small")
def test_an_untrained_model_gets_no_algorithm_and_its_agreement_is_that_of_the_source():
    sorter = si.train_sorter(si.sorter_config(3, 3, n_layers=1, d_model=16), steps=0)
    found = explain_by_subspaces(sorter)
    assert found.best is None
    for row in found.ladder.itertuples():
        outputs = run_alone(found.source(row.name), found.inputs.tolist())
        assert row.agreement == (np.array(outputs) == sorter(found.inputs)).all(axis=1).mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", sized(["decoys", "unique", "count", "untrained"], ["decoys"]))
def test_the_whole_search_names_larger_models_rightly(name):
    vocab, length = range(sized(8, 4)), sized(8, 4)
    counts = [rasp.numerical(rasp.Aggregate(rasp.length.selector, rasp.numerical(rasp.tokens == v))) for v in vocab]
    makers = {
        # It computes the counts too, and never uses them.
        "decoys": lambda: (rasp.compile(rasp.sort(), vocab, length, decoys=counts), "rank"),
        "unique": lambda: (rasp.compile(rasp.sort_unique(), range(12), 6), "rank"),
        "count": lambda: (rasp.compile(rasp.counting_sort(range(5)), range(5), 6), "count"),
        "untrained": lambda: (si.train_sorter(si.sorter_config(6, 6, n_layers=2, d_model=32), steps=0), None),
    }
    model, expected = makers[name]()
    found = explain_by_subspaces(model)
    assert found.ladder.name[found.ladder.fits].tolist() == [expected] * (expected is not None)
    assert set(found.tests.name[found.tests.fits]) == {expected} - {None}


def test_counts_are_never_sought_in_the_whole_stream_which_holds_the_items_too():
    found = explain_by_subspaces(
        si.train_sorter(si.sorter_config(3, 6, n_layers=1, d_model=4, attn_only=True), steps=0)
    )
    assert set(found.tests.query("name == 'count'").dims) == {2}


@pytest.mark.slow
def test_a_sorter_with_soft_attention_gets_no_program_and_is_still_found_to_count():
    found = si.explain(si.load("sorter-plain"))
    assert (found.best, found.program) == ("count", None)
    assert found.ladder.fits.tolist() == [True, False]
    assert found.heads.has_rule.tolist() == [True, False, False]
    assert run_alone(found.source(), [[3, 0, 9, 3]]) == [[0, 3, 3, 9]]


@pytest.mark.slow
def test_the_last_and_the_next_output_of_a_generating_sorter_are_not_taken_for_counts():
    found = si.explain(si.load("sorter-autoregressive"))
    carried_over = found.tests.query("name == 'count' and interchange > 0.9")
    assert (found.best, set(carried_over.holds)) == (None, {"answer"})
    assert "the least token above the current one" in list(found.steps.rule)


@pytest.mark.slow
def test_a_generating_sorter_that_does_count_is_found_to():
    task = si.SequenceTask(length=5, vocab=3, autoregressive=True, separator=True)
    is_item = rasp.Select(rasp.indices, rasp.indices, lambda key, _: key < 5)
    at_most = [rasp.Select(rasp.tokens, rasp.indices, lambda key, _, v=v: key in range(v + 1)) for v in (0, 1)]
    passed = [rasp.SelectorWidth(each & is_item) + 5 <= rasp.indices for each in at_most]
    program = rasp.SequenceMap(lambda first, second: int(first) + int(second), *passed)
    assert explain_by_subspaces(rasp.compile(rasp.for_task(program, task)), quick=True).best == "count"
