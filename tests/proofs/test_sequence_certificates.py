import dataclasses
import itertools
import re

import numpy as np
import pytest
import torch

import sortinterp as si
from tests.proofs.planted import faulty_generator, faulty_sorter
from tests.proofs.test_bounds import by_hand, with_large_key_bias, with_one_wrong_input
from tests.sizes import sized
from tests.sorter_helpers import generated, random_on, trained_sorter

pytestmark = pytest.mark.filterwarnings("ignore:this model is near chance")


def only(sequence):
    return lambda items: (items == sequence).all(axis=1)


def test_a_fault_on_one_input_in_a_million_is_found_by_enumeration():
    task, planted = si.SequenceTask(length=6, vocab=10), [9, 7, 3, 1, 4, 1]
    found = si.certify(faulty_sorter(task, only(planted)))
    assert (found.holds, found.method, found.counterexample, found.checked) == (False, "enumeration", planted, 973_142)
    assert (found.output, found.answer) == ([1, 1, 3, 4, 7, 0], sorted(planted))
    assert f"on {planted} it gives [1, 1, 3, 4, 7, 0]" in repr(found)


@pytest.mark.parametrize("unique", [False, True])
def test_each_input_of_each_length_is_run_once(unique):
    task, seen = si.SequenceTask(length=4, vocab=5, min_length=2, unique=unique), []

    def never(items):
        seen.extend(map(tuple, items.tolist()))
        return np.zeros(len(items), bool)

    sorter = faulty_sorter(task, never)
    seen.clear()
    found = si.certify(sorter)
    every = [
        row for n in (2, 3, 4) for row in itertools.product(range(5), repeat=n) if not unique or len(set(row)) == n
    ]
    assert seen == every
    assert (found.holds, found.proof, found.checked) == (True, "floating-point", len(every))
    assert (found.proved_share, found.completed, found.margin) == (1, 1, 1)


def test_enumeration_agrees_with_a_plain_greedy_loop():
    task = si.SequenceTask(length=3, vocab=4, autoregressive=True, separator=4)
    trained = si.train_sorter(si.sorter_config(task=task, n_layers=1, d_model=16), 60, batch_size=64, snapshots=[0, 20])
    inputs, shares = task.every_input(), set()
    for sorter in [*trained.snapshots.values(), trained]:
        is_right = (generated(sorter.model, [[*row, 4] for row in inputs], 3) == np.sort(inputs)).all(axis=1)
        found = si.certify(sorter, method="enumeration")
        assert (found.proved_share, found.checked, found.holds) == (is_right.mean(), 64, is_right.all())
        assert found.counterexample == next(iter(inputs[~is_right].tolist()), None)
        assert si.certify(sorter).proved_share <= found.proved_share
        shares.add(found.proved_share)
    assert len(shares) == 3


def test_the_margin_is_the_least_lead_over_all_logits():
    sorter = trained_sorter()
    inputs = sorter.task.every_input()
    logits, answers = sorter.model(torch.tensor(inputs)), torch.tensor(np.sort(inputs))[..., None]
    leads = logits.gather(2, answers)[..., 0] - logits.scatter(2, answers, -np.inf).max(dim=2).values
    assert si.certify(sorter, method="enumeration").margin == pytest.approx(leads.min().item(), abs=1e-4)


def test_a_token_that_is_no_output_is_an_error_and_the_target_is_named():
    targets = {"up": "sort", "distinct": lambda items: sorted(set(items))}
    task = si.SequenceTask(targets, 3, values="cab", min_length=1, autoregressive=True, separator=True, eos=True)
    assert si.certify(faulty_generator(task, lambda *_: False)).checked == 2 * (3 + 9 + 27)
    found = si.certify(faulty_generator(task, lambda items, target: (items, target) == (["b", "b"], "distinct")))
    assert (found.counterexample, found.target, found.output[0], found.answer) == (["b", "b"], "distinct", None, ["b"])


def test_inputs_outside_the_task_are_left_out_and_those_outside_the_sampler_are_not():
    def majority(items):
        return None if sum(items) == 2 else sum(items) > 2

    def model(tokens):
        return torch.eye(2)[(tokens.cumsum(dim=1) % 4 > 2).long()]  # wrong on four ones alone

    task = si.SequenceTask(majority, 4, 2, labels=[False, True], sampler=[[0, 0, 0, 1], [1, 1, 1, 0]])
    found = si.certify(si.Sorter.from_model(model, task=task), method="enumeration")
    assert (found.counterexample, found.output, found.answer) == ([1, 1, 1, 1], False, True)
    assert (found.checked, found.proved_share) == (10, 0.9)


def test_a_search_finds_errors_far_from_the_samplers_inputs():
    task = si.SequenceTask(length=12, vocab=30, sampler=[[0] * 12, [1] * 12])
    found = si.certify(faulty_sorter(task, lambda items: items.min(axis=1) > 2), method="search")
    assert found.holds is False
    assert min(found.counterexample) > 2


def test_a_search_follows_the_margin_to_errors_that_samples_miss():
    task = si.SequenceTask(length=8, vocab=30, unique=True)

    def wrong_below(total):
        def model(tokens):
            logits = torch.eye(30)[tokens.sort().values]
            logits[:, 0] *= (tokens.sum(dim=1, keepdim=True) - total) / 100
            return logits

        return si.Sorter.from_model(model, task=task)

    found = si.certify(wrong_below(31.5))  # seven of 5.9 million sets
    assert (found.holds, found.method, found.proved_share) == (False, "search", 0)
    assert (len(set(found.counterexample)), sum(found.counterexample) < 32) == (8, True)
    assert si.certify(wrong_below(27.5)).holds is None


def test_reading_the_answer_ahead_proves_nothing():
    task = si.SequenceTask(length=3, vocab=4, autoregressive=True, separator=4)
    peeking = si.Sorter.from_model(lambda tokens: torch.eye(5)[tokens.roll(-1, 1)], task=task)
    assert si.certify(peeking).holds is False
    hooked = random_on(task)
    hooked.model.add_hook("blocks.0.hook_resid_post", lambda stream, hook: stream.roll(-1, 1))
    with pytest.raises(ValueError, match="later tokens"):
        si.certify(hooked)


@pytest.mark.parametrize(("length", "output"), [(4, 0), (4, 1), (4, 2), (2, 0)])
def test_reading_ahead_at_a_single_output_proves_nothing(length, output):
    task = si.SequenceTask(length=4, vocab=3, min_length=2, autoregressive=True, separator=3)
    honest = faulty_generator(task, lambda *_: False)._callable

    def peeking(tokens):
        logits, at = honest(tokens), length + output
        if at < tokens.shape[1] and tokens[0, length] == task.separator:
            logits[:, at] = torch.eye(4)[tokens[:, min(at + 1, tokens.shape[1] - 1)]]
        return logits

    assert si.certify(si.Sorter.from_model(peeking, task=task)).holds is False


def test_a_hook_that_adds_noise_is_refused_in_one_pass_too():
    sorter, generator = random_on(si.SequenceTask(length=3, vocab=4)), torch.Generator().manual_seed(0)
    sorter.model.add_hook("hook_embed", lambda stream, hook: stream + torch.randn(stream.shape, generator=generator))
    with pytest.raises(ValueError, match="chance"):
        si.certify(sorter)


def test_enumeration_proves_the_real_model_and_not_its_shortcut():
    sorter = with_large_key_bias()
    found = si.certify(sorter)
    assert found.holds is False
    assert generated(sorter.model, [[*found.counterexample, 3]], 2).tolist() == [found.output] != [found.answer]


def test_compiled_models():
    assert si.certify(si.rasp.compile(si.rasp.sort(), vocab="abc", max_length=3)).checked == 3 + 9 + 27
    assert si.certify(si.rasp.compile(si.rasp.sort_unique(), vocab="abc", max_length=4)).checked == 3 + 6 + 6
    with pytest.warns(UserWarning, match="seems to be none"):
        found = si.certify(si.rasp.compile(si.rasp.reverse(), vocab="abc", max_length=3))
    assert (found.counterexample, found.output, found.answer) == (["a", "b"], ["b", "a"], ["a", "b"])
    counter = si.rasp.compile(si.rasp.histogram(), vocab="ab", max_length=3)
    task = si.SequenceTask(lambda items: [items.count(x) for x in items], 3, values="ab", labels=[3, 2, 1, 7])
    assert si.certify(counter, task=task).holds
    found = si.certify(counter, task=dataclasses.replace(task, target=lambda items: [7] * 3))
    assert (found.output, found.answer, found.margin) == ([3, 3, 3], [7, 7, 7], -np.inf)


def test_limits_and_refusals():
    sorter = random_on(si.SequenceTask())
    with pytest.raises(ValueError, match=r"10\^10.0 inputs"):
        si.certify(sorter, method="enumeration")
    with pytest.raises(ValueError, match="for a sequence model, method"):
        si.certify(sorter, method="solver")
    with pytest.raises(TypeError, match=r"agent\.on"):
        si.certify(si.reference_agent(3), task=sorter.task)
    found = si.certify(trained_sorter(), time_limit=0)
    assert (found.holds, found.proved_share, found.completed) == (None, 0, 0)


@pytest.mark.parametrize(
    ("sorter", "refused", "offered"),
    [
        (lambda: random_on(si.SequenceTask(length=3)), "bounds", ["search", "enumeration"]),
        (lambda: random_on(si.SequenceTask()), "bounds", ["search"]),
        (lambda: si.rasp.compile(si.rasp.sort(), vocab="ab", max_length=2), "bounds", ["search", "enumeration"]),
        (lambda: by_hand(9, 16), "enumeration", ["search", "bounds"]),
        (lambda: si.reference_agent(13), "enumeration", ["search", "solver"]),
    ],
)
def test_a_refusal_names_the_methods_that_can_serve(sorter, refused, offered):
    with pytest.raises(ValueError, match=refused) as caught:
        si.certify(sorter(), method=refused)
    assert re.findall(r'method="(\w+)"', str(caught.value)) == offered


@pytest.mark.slow
def test_a_trained_sorter_is_proved_on_billions_of_inputs():
    length, vocab, steps = sized((10, 16, 1500), (5, 8, 300))
    task = si.SequenceTask(length=length, vocab=vocab, unique=True, autoregressive=True, separator=True)
    shape = {"n_layers": 1, "n_heads": 1, "d_model": 32, "d_head": 32, "attn_only": True, "normalization_type": "LN"}
    settings = {"batch_size": 256, "learning_rate": 0.01, "anneal_lr": True}
    sorter = si.train_sorter(si.sorter_config(task=task, **shape), steps, **settings)
    assert si.certify(sorter, method="bounds", time_limit=60).holds
    every_set = np.array(list(itertools.combinations(range(vocab), length)))
    assert si.evaluate(sorter, np.random.default_rng(0).permuted(every_set, axis=1)).accuracy == 1


@pytest.mark.slow
def test_bounds_prove_a_sorter_that_a_search_cannot_and_never_one_with_a_wrong_input():
    perfect = by_hand(8, 16)
    assert 'method="bounds"' in repr(searched := si.certify(perfect))
    proved = si.certify(perfect, method="bounds")
    assert (searched.holds, proved.holds, proved.proved_share, proved.proof) == (None, True, 1, "floating-point")
    flawed = with_one_wrong_input([2, 0, 5, 3], 6)
    found = si.certify(flawed, method="bounds", time_limit=60)
    assert (found.holds, found.counterexample) == (False, [2, 0, 5, 3])
    assert 0 < found.proved_share <= si.certify(flawed, method="enumeration").proved_share == 359 / 360
