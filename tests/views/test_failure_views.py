import numpy as np
import pytest
import torch

import sortinterp as si
from sortinterp.views.core.pages import Page
from tests.browser import on_both_screens
from tests.outside import outside_sorter
from tests.proofs.planted import faulty_sorter
from tests.sorter_helpers import random_on


def test_the_attention_is_that_of_the_first_wrong_output():
    task = si.SequenceTask(length=3, vocab=4, autoregressive=True, bos=True, separator=True, eos=True)
    sorter = random_on(task)
    found = si.failures(sorter)
    for row, example in found.examples.head(3).iterrows():
        answers, attention = si.show(found, example=row).data
        assert list(answers.text[0]) == [*map(str, example.answer), "EOS"]
        read = [task.bos, *example.input, task.separator, *example.answer[: example.first_wrong]]
        _, cache = sorter.model.run_with_cache(torch.tensor([read]))
        np.testing.assert_allclose(attention.z, np.vstack([cache["pattern", n][0, :, -1] for n in (0, 1)]), atol=1e-5)
    sorter.model.unembed.b_U.data[task.separator] += 100
    with pytest.raises(ValueError, match="have changed"):
        si.show(found)


def test_a_model_without_weights_shows_a_window_on_its_answer():
    task = si.SequenceTask(length=40, vocab=50, sampler=[range(40), range(1, 41)])
    sorter = faulty_sorter(task, lambda items: items[:, 0] == 1, at=38)
    figure = si.show(si.failures(sorter, samples=100))
    (answers,) = figure.data
    assert figure.layout.title.text == "The model gives 40 where 39 is right"
    assert (answers.text[0][-2], answers.text[1][-2], figure.layout.shapes[0].x0) == ("39", "40", 9.5)
    with pytest.raises(ValueError, match="no failing input"):
        si.show(si.failures(sorter, range(40)))


@pytest.mark.filterwarnings("ignore:this model is near chance")
def test_nothing_is_drawn_after_an_early_end():
    task = si.SequenceTask(length=2, vocab=3, autoregressive=True, separator=True, eos=True)
    silent = si.Sorter.from_model(lambda tokens: torch.eye(5)[torch.full_like(tokens, task.eos)], task=task)
    (answers,) = si.show(si.failures(silent)).data
    assert list(map(list, answers.text)) == [["0", "0", "EOS"], ["EOS", "", ""]]


def test_a_certificate_has_a_bar_only_for_what_was_proved():
    task = si.SequenceTask(length=3, vocab=4)
    sorter = faulty_sorter(task, lambda items: items[:, 0] == 1)
    searched, counted = (si.show(si.certify(sorter, method=method)) for method in ("search", "enumeration"))
    assert (searched.layout.title.text, searched.data) == ("A counterexample", ())
    assert list(counted.data[0].x) == [0.75]
    proved = si.show(si.certify(si.reference_agent(4)))
    assert (proved.layout.title.text, list(proved.data[0].x)) == ("Proved right", [1])


@on_both_screens
@pytest.mark.slow
def test_every_output_and_token_of_an_error_can_be_read(browser, tmp_path, screen):
    arena, task = outside_sorter("arena_sorted_list"), si.SequenceTask(length=40, vocab=500)
    long = faulty_sorter(task, lambda items: items[:, 0] > 250, at=38)
    error = si.show(si.failures(arena))
    page = Page("Errors").view(error).view(si.show(si.certify(arena))).view(si.show(si.failures(long, samples=100)))
    with browser.open(page.save(tmp_path / "errors.html"), **screen) as visit:
        first, _, last = visit.page.locator(".sortinterp-view").all()
        assert first.locator(".x2tick text").count() == np.shape(error.data[1].z)[1]
        assert last.locator(".heatmap-label").count() == 2 * 12
        assert visit.layout_faults() + visit.faint_text() == []
