"""The views on other moves, noise, the user's policy or environment, and any sequence task."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch

import sortinterp as si
from sortinterp.tasks.external import as_agent_task
from sortinterp.views.core.pages import Page
from tests.browser import DESKTOP, PHONE, on_both_screens
from tests.helpers import random_agent
from tests.sorter_helpers import random_on

NOISY = si.SwapTask(4, "any", noise=0.3, hidden=0.3)
GENERATING = si.SequenceTask({"down": "reverse"}, 3, 5, autoregressive=True, bos=True, separator=True, first_token=2)
READ = ["BOS", "down", "4", "0", "2", "SEP", "2", "0"]  # what a model on that task reads for [4, 0, 2]


class Lamps(gymnasium.Env):
    """Press one of three buttons, and see a random row of lamps."""

    observation_space, action_space = gymnasium.spaces.MultiBinary(4), gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(2, size=4), 0.0, False, False, {}


def frames(view):
    return view._drawing().data["frames"]


def patterns(model, tokens):
    return model.model.run_with_cache(torch.as_tensor(tokens))[1]["pattern", 0].numpy()


def optimal(task):
    return si.Agent.from_policy(task.correct, task=task)


@pytest.mark.parametrize(
    ("moves", "rows"),
    [
        ("any", ["0. Swaps 40 and 10.", "1. Swaps 30 and 20.", "2. Sorted."]),
        ("prefix", ["0. Reverses 40 30 20 10.", "1. Sorted."]),
        ([[3, 2, 0, 1], [0, 1, 3, 2], [1, 2, 3, 0]], ["0. Makes move 0.", "1. Reverses 40 30.", "2. Sorted."]),
    ],
)
def test_the_episode_of_a_policy_has_a_row_for_each_step(moves, rows):
    agent = optimal(si.SwapTask(4, moves))
    figure = si.views.episode(agent, [40, 30, 20, 10])
    assert list(figure.layout.yaxis.ticktext) == rows
    assert np.array(figure.data[0].text, int).tolist() == agent.sort([40, 30, 20, 10]).states


def test_a_noisy_episode_shows_the_attention_on_what_the_agent_saw():
    agent, start = random_agent(task=NOISY, scale=2), [40, 10, 30, 20]
    course, shown = agent.sort(start, seed=3), frames(si.views.episode(agent, start, seed=3))
    seen = np.array(course.observations)
    assert (seen == 4).any()
    assert [frame["tokens"] for frame in shown[:-1]] == np.array(["10", "20", "30", "40", "?"])[seen].tolist()
    np.testing.assert_allclose([frame["attention"] for frame in shown[:-1]], patterns(agent, seen), atol=2e-5)
    correct = NOISY.correct(course.states[:-1])[np.arange(len(seen)), course.actions]
    assert ["wrongly" not in frame["caption"] for frame in shown[:-1]] == correct.tolist()
    assert "loop" not in shown[-1]["caption"]


def test_the_last_row_marks_gaps_only_for_swaps():
    agent, tokens = random_agent(task=si.SwapTask(4, "any"), scale=2), [2, 0, 3, 1]
    marks = {trace.name: trace for trace in si.views.last_row(agent, tokens).data}
    row = si.evaluate(agent).orientation * patterns(agent, [tokens])[0, 0, -1]
    left, right = max(agent.task.swaps, key=lambda pair: row[pair[0]] - row[pair[1]])
    assert (marks["largest gap"].x[0], marks["largest gap"].x[3]) == (left - 0.25, right + 0.25)
    assert list(marks["chosen swap"].x) == agent.task.swaps[agent.act(tokens)].tolist()
    flipped = si.views.last_row(random_agent(task=si.SwapTask(4, "prefix")), tokens)
    assert [trace.name for trace in flipped.data] == ["attention", "chosen move"]


def test_violins_keep_repeated_and_hidden_tokens_apart():
    agent, seen = random_agent(task=NOISY, scale=2), np.array([[0, 0, 4, 2], [4, 4, 2, 0]])
    figure, rows = si.views.attention_by_token(agent, seen), patterns(agent, seen)[:, 0, -1]
    assert figure.layout.xaxis.ticktext == ("0", "2", "hidden")
    for violin, token in zip(figure.data, [0, 2, 4], strict=False):
        np.testing.assert_allclose(violin.y, rows[seen == token], atol=1e-6)


def test_views_that_need_what_an_agent_lacks_say_so():
    policy, lamps = optimal(si.SwapTask(4)), random_agent(task=as_agent_task(Lamps))
    for view in (si.views.attention, si.views.attention_matrix, si.views.last_row, si.views.attention_by_token):
        with pytest.raises(ValueError, match="has only its choices"):
            view(policy, [1, 0, 2, 3])
        view(lamps, [1, 0, 1, 1])
    for view in (lambda: si.views.episode(lamps, [1, 0, 1, 1]), lambda: si.views.explorer(lamps)):
        with pytest.raises(ValueError, match="needs to know which moves are right"):
            view()
    subtitle = si.views.last_row(lamps, [1, 0, 1, 1]).layout.title.subtitle.text
    assert subtitle == f"Takes action {lamps.act([1, 0, 1, 1])}."


def test_every_token_that_a_sorter_reads_is_labelled():
    sorter = random_on(GENERATING, n_layers=1)
    ids = [GENERATING.bos, GENERATING.target_tokens["down"], 6, 2, 4, GENERATING.separator, 4, 2]
    (frame,) = frames(si.views.attention(sorter, [4, 0, 2]))
    assert (frame["caption"], frame["tokens"]) == ("Input: 4 0 2", READ)
    np.testing.assert_allclose(frame["attention"], patterns(sorter, [ids])[0], atol=2e-5)
    for view in (si.views.attention_matrix, si.views.residual_stream, si.views.mlp_activations):
        assert list(view(sorter, [4, 0, 2]).layout.xaxis.ticktext) == READ
    assert si.views.embeddings(sorter).data[1].hovertext == ("BOS", "down", "0", "1", "2", "3", "4", "5")

    by_position = [f"{position}: {token}" for position, token in enumerate(READ, start=-2)]
    assert list(si.views.patching(si.ablate(sorter, [4, 0, 2])).layout.xaxis.ticktext) == by_position
    assert list(si.views.logit_lens(si.logit_lens(sorter, [4, 0, 2])).layout.xaxis.ticktext) == by_position[-3:]
    mixed = si.views.patching(si.ablate(sorter, [[4, 0, 2], [1, 3, 0]]))
    assert mixed.layout.xaxis.ticktext == ("-2: BOS", "-1: down", "0", "1", "2", "3: SEP", "4", "5")


def test_patching_draws_the_neurons_that_matter_most_and_each_heads_input():
    table = si.ablate(random_on(GENERATING, n_layers=1), [4, 0, 2], site=["mlp_post", "k_input"])
    figure, neurons = si.views.patching(table), table[table.site == "mlp_post"]
    strongest = neurons.groupby("neuron").value.max().nlargest(24)
    assert figure.layout.yaxis.ticktext == tuple(f"0.{neuron}" for neuron in strongest.index)
    np.testing.assert_allclose(figure.data[0].z.max(axis=1), strongest)
    assert figure.layout.annotations[0].text == f"Neurons: top 24 of {neurons.neuron.nunique()}"
    np.testing.assert_allclose(figure.data[1].z.ravel(), table.value[table.site == "k_input"])


def figures_of_other_tasks():
    views, sorter, start = si.views, random_on(GENERATING), [40, 10, 30, 20]
    yield views.episode(optimal(si.SwapTask(6, "prefix")), [300, 100, 200, 600, 500, 400])
    yield views.episode(si.Agent.from_policy(lambda x: x[:, :-1] > x[:, 1:], task=si.SwapTask(4, hidden=0.3)), start)
    for agent in (random_agent(task=NOISY, scale=2), random_agent(task=si.SwapTask(4, "prefix"), scale=2)):
        yield from (views.last_row(agent, start), views.attention_by_token(agent), views.embeddings(agent))
        yield from (getattr(views, name)(getattr(si, name)(agent)) for name in ("failures", "causal_tests", "circuits"))
        yield views.ablate_heads(si.ablate_heads(agent, by_swap=True))
    yield from (views.attention_matrix(sorter, [4, 0, 2]), views.embeddings(sorter))
    yield views.patching(si.ablate(sorter, [4, 0, 2], site=["mlp_post", "k_input"]))
    yield views.patching(si.patch(sorter, [4, 0, 2], [1, 3, 0], metric="accuracy"))
    yield views.ablate_heads(si.ablate_heads(sorter, by_position=True))
    for name in ("logit_lens", "logit_attribution", "circuits", "linear_probe", "ablate_heads"):
        yield getattr(views, name)(getattr(si, name)(sorter))


@pytest.mark.slow
def test_the_figures_of_other_tasks_fit_and_are_legible_in_both_themes(browser, tmp_path):
    report = Page("Other tasks")
    for figure in figures_of_other_tasks():
        report.view(figure)
    for screen in (DESKTOP, PHONE | {"color_scheme": "dark"}):
        with browser.open(report.save(tmp_path / "tasks.html"), **screen) as visit:
            assert visit.layout_faults() + visit.faint_text() == []


def test_a_few_huge_votes_leave_the_others_their_colour():
    figure = si.views.votes(si.load("agent-any-swaps"))
    sizes = np.abs(np.array([panel.z for panel in figure.data], float)) / figure.layout.coloraxis.cmax
    assert np.nanmax(sizes) > 50
    assert np.nanquantile(sizes, 0.75) > 0.1


def figures_by_move():
    agent = random_agent(task=si.SwapTask(3, "any"), n_heads=2, d_head=4)
    results = [si.logit_lens(agent), si.logit_attribution(agent), si.circuits(agent)]
    return [si.show(result) for result in [*results, si.ablate_heads(agent, by_swap=True)]]


def test_moves_are_named_and_an_ablations_row_says_which_heads_are_kept():
    *_, ablations = figures = figures_by_move()
    for figure in figures:
        *_, last = (axis for axis in figure.select_xaxes() if axis.ticktext)
        assert last.ticktext == ("0↔1", "0↔2", "1↔2")
    assert ablations.layout.yaxis.ticktext == ("all but L0 H0", "all but L0 H1", "all", "none")
    assert ablations.layout.yaxis2.ticktext == ("only L0 H0", "only L0 H1", "all", "none")


@on_both_screens
@pytest.mark.slow
def test_named_moves_clipped_votes_and_step_zero_are_drawn_legibly(browser, tmp_path, screen):
    history = pd.DataFrame({"step": [0, 10, 1000, 10**6], "loss": [4, 3, 2, 1], "accuracy": [0, 0.1, 0.5, 1]})
    report = Page("Figures").view(si.views.curve(history, "step", ["loss", "accuracy"], title=""))
    for figure in [*figures_by_move(), si.views.votes(si.load("agent-any-swaps"))]:
        report.view(figure)
    with browser.open(report.save(tmp_path / "figures.html"), **screen) as visit:
        curve, lens, *_ = visit.page.locator(".sortinterp-view").all()
        assert curve.locator(".xtick text").all_text_contents() == ["0", "10", "1k", "1M"]
        assert curve.locator(".scatterlayer .point").count() == 8
        assert lens.locator(".xtick text").all_text_contents() == ["0↔1", "0↔2", "1↔2"]
        assert visit.layout_faults() + visit.faint_text() == []
        curve.locator(".scatterlayer .point").first.hover(force=True)
        assert curve.locator(".hovertext .nums").text_content().startswith("0: 4")
