"""The decompiler, on compiled models whose program is known, on models with none, and on other people's."""

import functools
import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import sortinterp as si
from sortinterp import rasp
from sortinterp.explanations.explanation import defined_by
from tests.browser import browser  # noqa: F401
from tests.helpers import run_alone
from tests.outside import outside_sorter
from tests.sizes import sized
from tests.sorter_helpers import distinct_sorted, is_palindrome, majority, random_on, signs

ITEMS = [[7, 2, 9, 4], [0, 3, 1, 2], [5, 4, 8, 6]]
ITEMS_OF_FOUR = np.random.default_rng(0).integers(10, size=(600, 4))


def generating(target, **fields):
    return si.SequenceTask(target, 4, 10, unique=True, autoregressive=True, separator=True, **fields)


MIXED_COPY = generating("copy", min_length=2, eos=True)
KNOWN = {
    "rank": ("rank", lambda: rasp.compile(rasp.sort_unique(), range(10), 4), sorted),
    "rank with repeats": ("rank", lambda: rasp.compile(rasp.sort(), range(10), 4), sorted),
    "count": ("count", lambda: rasp.compile(rasp.counting_sort(range(10)), range(10), 4), sorted),
    "successor": ("successor", lambda: rasp.compile(rasp.successor_sort(generating("sort"))), sorted),
    "induction": ("induction", lambda: rasp.compile(rasp.induction_copy(generating("copy"))), list),
    "position": ("position", lambda: rasp.compile(rasp.position_copy(generating("copy"))), list),
    "induction with EOS": ("induction", lambda: rasp.compile(rasp.induction_copy(MIXED_COPY)), list),
    "position with EOS": ("position", lambda: rasp.compile(rasp.position_copy(MIXED_COPY)), list),
    "reverse": ("position", lambda: rasp.compile(rasp.reverse(), range(10), 4), lambda items: items[::-1]),
}


@functools.cache
def explained(name):
    return si.explain(KNOWN[name][1]())


def compiled_again(found):
    adapter = found.model.adapter
    if adapter.task is not None:
        return rasp.compile(found.program)
    return rasp.compile(found.program, adapter.vocab, adapter.max_length, distinct=adapter.distinct)


@pytest.mark.parametrize("name", KNOWN)
def test_a_compiled_program_decompiles_to_its_own_mechanism_and_compiles_back(name):
    mechanism, _, answer = KNOWN[name]
    found, expected = explained(name), list(map(answer, ITEMS))
    assert (found.best, found.kept) == (mechanism, 1)
    assert (found.steps.kept == 1).all()
    assert (found.steps[["removed", "kept_null"]] < 0.99).all(axis=None)
    assert run_alone(found.source(), ITEMS) == expected
    assert list(map(compiled_again(found), ITEMS)) == expected


def test_a_source_that_was_found_at_one_length_holds_at_others():
    inputs = [[3], [5, 1], [7, 2, 9, 4, 0, 8, 1]]
    for name in ("position", "reverse", "rank", "count"):
        assert run_alone(explained(name).source(), inputs) == list(map(KNOWN[name][2], inputs))
    assert run_alone(si.explain(KNOWN["reverse"][1](), ITEMS_OF_FOUR).source(), inputs) == [x[::-1] for x in inputs]
    task = generating("reverse")
    backwards = rasp.compile(rasp.for_task(fetched(lambda position: 7 - position), task))
    assert run_alone(si.explain(backwards).source(), inputs) == [items[::-1] for items in inputs]


def fetched(place):
    """Each position outputs the token at the place that a function gives for it."""
    selector = rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == place(query))
    return rasp.Aggregate(selector, rasp.tokens, default=0)


def test_a_source_whose_numbers_hold_at_one_length_refuses_others():
    run = defined_by(si.explain(rasp.compile(fetched(lambda _: 3), range(10), 4), ITEMS_OF_FOUR).source())["run"]
    assert run([7, 2, 9, 4]) == [4] * 4
    for items in ([7, 2], [7, 2, 9, 4, 1]):
        with pytest.raises(ValueError, match=f"fitted for 4 items, and do not hold for {len(items)}"):
            run(items)


def test_lines_are_at_the_heads_that_the_compiler_chose_and_a_decoy_gets_none():
    before = rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == query - 1)
    model = rasp.compile(rasp.sort_unique(), range(8), 4, decoys=rasp.Aggregate(before, rasp.tokens).named("decoy"))
    found, decoy = si.explain(model), model.operation("decoy")
    places = [model.operation(name) for name in ("target_position", "sort")]
    assert list(zip(found.steps.layer, found.steps.heads, strict=True)) == [(at.layer, (at.head,)) for at in places]
    row = found.heads.set_index(["layer", "head"]).loc[decoy.layer, decoy.head]
    assert (row.ablated, row.has_rule, row.attends) == (1, False, "attends mostly to the previous token")


def mirrored(name):
    mirror = rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == 3 - query)
    return rasp.Aggregate(mirror, rasp.tokens, default=0).named(name)


def test_a_twin_of_a_head_joins_its_line_unless_nothing_reads_it():
    compiled = rasp.compile(rasp.for_task(mirrored("used"), si.SequenceTask("reverse", 4, 6)), decoys=mirrored("twin"))
    used, twin = (compiled.operation(name).head for name in ("used", "twin"))
    assert list(si.explain(compiled).steps.heads) == [(used,)]

    attention = compiled.model.blocks[0].attn
    for weights in (attention.W_V, attention.W_O):
        weights.data[twin] = weights.data[used]
    (step,) = si.explain(si.Sorter.from_model(compiled.model, compiled.task)).steps.itertuples()
    assert (step.heads, step.rule) == ((0, 1), "the tokens whose position is 3 - the current position")
    assert step.removed < 0.3 < 0.99 < step.interchange


def test_the_page_draws_each_line_beside_its_heads_attention(browser, tmp_path):  # noqa: F811
    found = explained("induction")
    example = found.example([7, 2, 9, 4])
    assert example.tokens == ["BOS", 7, 2, 9, 4, "SEP", 7, 2, 9]
    assert example.lines[-1].selected[6:].argmax(axis=1).tolist() == [2, 3, 4]
    assert example.lines[-1].attention[0, 6:].argmax(axis=1).tolist() == [2, 3, 4]
    with browser.open(si.views.explanation(found, sequence=[7, 2, 9, 4]).save(tmp_path / "page.html")) as visit:
        assert visit.page.locator("canvas").count() >= 2 * len(found.steps)
        assert all(rule in visit.page.inner_text("body") for rule in found.steps.rule)


def test_text_and_numbers_are_read_out():
    counts = si.explain(rasp.compile(rasp.histogram(), "abc", 5))
    assert run_alone(counts.source(), [list("abacabaa")]) == [[5, 2, 5, 1, 5, 2, 5, 5]]
    shares = si.explain(rasp.compile(rasp.frac_prevs(rasp.tokens == "a"), "abc", 5))
    assert run_alone(shares.source(), [list("abac")]) == [[1, 1 / 2, 2 / 3, 1 / 2]]
    np.testing.assert_allclose(compiled_again(shares)(list("abac")), [1, 1 / 2, 2 / 3, 1 / 2], atol=1e-3)


def test_a_head_that_lowers_the_logit_of_what_it_reads_suppresses():
    assert explained("successor").heads.copying[0] > 0.9
    model = rasp.compile(rasp.for_task(mirrored("bit"), si.SequenceTask("reverse", 4, 2))).model
    model.blocks[0].attn.W_O.data *= -1
    flipped = si.SequenceTask(lambda bits: [1 - bit for bit in bits[::-1]], 4, 2, bos=True)
    assert "suppresses" in si.explain(si.Sorter.from_model(model, flipped)).heads.job[0]


def test_a_model_with_hooks_of_its_own_gets_the_same_evidence():
    sorter = rasp.compile(rasp.successor_sort(generating("sort")))
    sorter.model.add_perma_hook("hook_embed", lambda stream, hook: stream * 1)
    pd.testing.assert_frame_equal(si.explain(sorter).steps, explained("successor").steps, atol=0.01)


@pytest.mark.parametrize(
    "task",
    [
        si.SequenceTask(length=4, vocab=5),
        si.SequenceTask(distinct_sorted, 4, 5, min_length=1, autoregressive=True, bos=True, separator=True, eos=True),
        si.SequenceTask("reverse", 4, 5, min_length=2, autoregressive=True, pad=True),
        si.SequenceTask(is_palindrome, 4, 3, labels=[False, True]),
        si.SequenceTask(signs, 4, values=range(-2, 3), labels=["negative", "zero", "positive"]),
        si.SequenceTask(majority, 5, 2, autoregressive=True, separator=True),
    ],
    ids=["one pass", "EOS", "padding", "one label", "labels", "one output"],
)
def test_an_untrained_model_gets_no_program_and_still_a_table_of_heads(task):
    found = si.explain(random_on(task))
    assert (found.best, found.program) == (None, None)
    assert len(found.heads) == 4
    assert "No program fits" in si.views.explanation(found).html()
    with pytest.raises(ValueError, match="no program fits"):
        found.source()


def test_a_compiled_random_table_gets_no_program_though_its_head_gets_a_rule():
    table = np.random.default_rng(0).integers(12, size=(12, 12)).tolist()
    first = rasp.Aggregate(rasp.Select(rasp.indices, rasp.indices, lambda key, _: key == 0), rasp.tokens, default=0)
    found = si.explain(rasp.compile(rasp.SequenceMap(lambda a, b: table[a][b], first, rasp.tokens), range(12), 2))
    assert found.program is None
    assert found.heads.has_rule.all()


@pytest.mark.slow
def test_a_model_that_has_memorised_a_random_table_gets_no_program():
    inputs = list(itertools.product(range(6), repeat=3))
    table = dict(zip(inputs, np.random.default_rng(0).integers(6, size=len(inputs)).tolist(), strict=True))
    task = si.SequenceTask(lambda items: table[tuple(items)], 3, 6, labels=range(6))
    config = si.sorter_config(task=task, n_layers=1, n_heads=2, d_model=64)
    sorter = si.train_sorter(config, task=task, steps=600, batch_size=128, learning_rate=3e-3)
    assert np.mean([sorter(list(items)) == label for items, label in table.items()]) > 0.8
    assert si.explain(sorter).program is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", sized(range(4), range(2)))
def test_a_small_sorter_with_soft_attention_gets_the_successor_and_not_all_larger_items(seed):
    task = si.SequenceTask(length=5, vocab=16, unique=True, autoregressive=True, separator=16)
    config = si.sorter_config(task=task, n_layers=1, n_heads=2, d_model=48, d_head=24, attn_only=True)
    found = si.explain(si.train_sorter(config, steps=400, learning_rate=3e-3, seed=seed))
    assert found.best == "successor"
    assert found.kept >= 0.97


def test_given_inputs_are_the_only_ones_used():
    inputs = list(itertools.permutations(range(7), 4))
    found = si.explain(explained("successor").model, inputs)
    assert found.best == "successor"
    assert set(map(tuple, found.inputs.tolist())) < set(inputs)
    with pytest.raises(ValueError, match="needs 32 or more"):
        si.explain(found.model, inputs[:5])


def test_a_time_limit_leaves_a_partial_result():
    found = si.explain(explained("rank").model, time_limit=1e-9)
    assert found.program is None
    assert "time limit" in si.views.explanation(found).html()


@functools.cache
def outside(name):
    return si.explain(outside_sorter(name))


def most_frequent(items):
    return Counter(items).most_common(1)[0][0]


OUTSIDE = {
    "arena_sorted_list": ("successor", sorted, lambda rng, n: rng.permutation(51)[: n % 51]),
    "arena_cumsum": ("mean", signs, lambda rng, n: rng.integers(-5, 6, n)),
    "gpt2_sort": ("successor", sorted, lambda rng, n: rng.permutation(150)[:n]),
    "gpt2_copy": ("induction", list, lambda rng, n: rng.permutation(150)[:n]),
    "gpt2_binary_majority": ("most frequent", most_frequent, lambda rng, n: rng.integers(2, size=n)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTSIDE)
def test_outside_models_get_their_published_mechanisms(name):
    (mechanism, answer, draw), found, rng = OUTSIDE[name], outside(name), np.random.default_rng(0)
    assert found.best == mechanism
    assert found.kept >= 0.97
    assert found.ladder.accuracy[0] == 1  # though ARENA's sorter itself errs on one input in a hundred
    inputs = [draw(rng, length).tolist() for length in (1, 3, 45, 149) for _ in range(10)]
    assert run_alone(found.source(), inputs) == list(map(answer, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", sized(list(OUTSIDE), ["arena_sorted_list"]))
def test_an_outside_model_agrees_with_its_compiled_program(name):
    found = outside(name)
    inputs = found.model.task.sample(0, 100, found.inputs.shape[1])
    assert si.compare(found.model, rasp.compile(found.program), inputs=inputs, samples=30).agreement >= 0.95


@pytest.mark.slow
def test_the_arena_sorters_heads_share_the_values():
    first, second = map(set, outside("arena_sorted_list").heads["values"])
    assert set(range(30, 35)) <= first <= set(range(27, 38))
    assert set(range(5, 27)) | set(range(39, 50)) <= second
    assert not second & set(range(30, 35))


@pytest.mark.slow
def test_removed_is_what_masking_the_keys_in_transformer_lens_gives():
    found = outside("arena_sorted_list")
    items = torch.tensor(found.inputs[:500])
    tokens = torch.hstack([items, torch.full((500, 1), 51), items.sort().values[:, :-1]])
    is_selected = tokens[:, None] == items.sort().values[:, :, None]

    def mask(scores, hook):
        scores[:, :, 10:] = scores[:, :, 10:].masked_fill(is_selected[:, None], -1e9)

    model = found.model.model
    masked = model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.attn.hook_attn_scores", mask)])
    stays = (masked.argmax(2) == model(tokens).argmax(2))[:, 10:]
    assert found.steps.removed[0] == pytest.approx(stays.float().mean().item(), abs=0.005)
