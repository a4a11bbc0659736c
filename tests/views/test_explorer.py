import numpy as np
import pytest
from playwright.sync_api import expect

import sortinterp as si
from sortinterp.models.folding import fold, softmax
from sortinterp.result import number
from sortinterp.views.core.pages import Page
from tests.browser import PHONE, on_both_screens
from tests.helpers import outside_agent, random_agent

TYPE_EACH = """(input, lines) => lines.map((line) => {
    input.value = line;
    input.dispatchEvent(new Event("input"));
    return [...input.getRootNode().querySelectorAll(".panel")].map((panel) => ({
        action: Number(panel.dataset.action),
        weights: [...panel.querySelectorAll("[role=slider]")].map((bar) => Number(bar.ariaValueNow)),
        largest: [...panel.querySelectorAll(".gaps .cell")].flatMap((cell, at) => cell.matches(".marked") ? [at] : []),
        seen: [...panel.querySelectorAll(".seen")].map((item) => item.textContent),
        marked: [...panel.querySelectorAll(".marked > .label")].map((label) => label.textContent),
        prediction: panel.querySelector(".predicted").textContent,
        verdict: panel.querySelector(".chosen").textContent,
        loop: [...panel.querySelectorAll(".state")].map((state) => state.textContent.split(" ").map(Number)),
    }));
})"""


@pytest.fixture
def explore(browser, tmp_path):
    def open_explorer(agents, sequence=None, rules=False, **options):
        view = si.views.explorer(agents, sequence=sequence, rules=rules)
        return browser.open(view.save(tmp_path / "explorer.html"), **options)

    return open_explorer


def typed(page, sequences):
    return page.get_by_label("Sequence").evaluate(TYPE_EACH, [", ".join(map(str, row)) for row in sequences.tolist()])


def items(page, panel=0):
    return [int(text) for text in page.locator(".panel").nth(panel).locator(".item").all_inner_texts()]


def weights(page):
    return np.array([float(bar.get_attribute("aria-valuenow")) for bar in page.get_by_role("slider").all()])


def action(page):
    return int(page.locator(".panel").get_attribute("data-action"))


def test_action_and_attention_are_the_agents_on_200_inputs(explore):
    agents = [si.reference_agent(6), random_agent(6, scale=3), random_agent(6, seed=1, scale=2, n_heads=3, d_head=4)]
    sequences = np.random.default_rng(0).normal(0, 100, (200, 6))
    with explore(agents) as visit:
        shown = typed(visit.page, sequences)
    for index, agent in enumerate(agents):
        expected = agent.act(sequences).tolist()
        assert len(set(expected)) > 2
        assert [panels[index]["action"] for panels in shown] == expected
        rows = softmax(fold(agent).scores(agent.adapter.encode(sequences))).reshape(200, -1)
        np.testing.assert_allclose([panels[index]["weights"] for panels in shown], rows, atol=1e-12)


def test_trained_agents_act_and_meet_the_prediction_as_evaluate_says(explore):
    agents = [outside_agent(name)[0] for name in ("reversed", "narrow", "uniform_attention")]
    sequences = si.permutations(6, samples=200)
    with explore(agents) as visit:
        shown = typed(visit.page, sequences)
        details = visit.page.locator(".detail").all_inner_texts()
    for agent, panels, detail in zip(agents, zip(*shown, strict=True), details, strict=True):
        assert [panel["action"] for panel in panels] == agent.act(sequences).tolist()
        top1 = np.mean([(panel["action"] in panel["largest"]) / len(panel["largest"]) for panel in panels])
        assert top1 == pytest.approx(si.evaluate(agent, sequences).top1)
        scores = si.evaluate(agent)
        assert f"accuracy {number(scores.accuracy)}, attention order {scores.order:.2f}" in detail
        assert ("reversed" in detail) == (scores.orientation < 0)


def test_a_bad_sequence_gets_a_message_and_a_good_one_clears_it(explore):
    answers = {
        "3 1 3 4": "3 is repeated",
        "3 1 3.0 4": "3.0 is repeated",
        "3 1 2": "1 number is missing",
        "3,,1,2": "1 number is missing",
        "": "4 numbers are missing",
        "1 2 3 4 5": "1 number is extra",
        "1 2 NaN 4": '"NaN" is not a number',
        "1 2 1e999 4": '"1e999" is not a number',
        "1 2 <b>x</b> 4": '"<b>x</b>" is not a number',
    }
    with explore(si.reference_agent(4)) as visit:
        page = visit.page
        for text, message in answers.items():
            page.get_by_label("Sequence").fill(text)
            assert message in page.get_by_role("alert").inner_text()
            assert page.get_by_role("button", name="Step").is_disabled()
        for text, sequence in {"[40, -10, 30, 20]": [40, -10, 30, 20], "4132": [4, 1, 3, 2]}.items():
            page.get_by_label("Sequence").fill(text)
            assert page.get_by_role("alert").inner_text() == ""
            assert items(page) == sequence


def test_play_follows_each_agent_to_sorted_order_or_into_its_loop(explore):
    agents, start = {"</script><b>": si.reference_agent(5), "random": random_agent(5)}, [50, 30, 40, 10, 20]
    good, bad = (agent.sort(start) for agent in agents.values())
    assert good.sorted
    assert not bad.sorted
    with explore(agents, start) as visit:
        page = visit.page
        assert page.locator(".name").all_inner_texts() == list(agents)
        page.clock.install()
        page.get_by_role("button", name="Play").click()
        assert page.get_by_role("button", name="Pause").is_visible()
        page.clock.run_for(60_000)
        assert [items(page, 0), items(page, 1)] == [good.states[-1], bad.states[-1]]
        assert page.locator(".progress").all_inner_texts() == [
            f"Sorted after {len(good.actions)} swaps",
            f"Stuck in a loop after {len(bad.actions)} swaps",
        ]
        page.get_by_role("button", name="Restart").click()
        assert items(page, 0) == items(page, 1) == start
        page.get_by_role("button", name="Shuffle").click()
        assert sorted(items(page)) == sorted(start) != items(page)


def test_dragging_a_weight_changes_the_choice_as_the_model_would(explore):
    agent, start = si.reference_agent(5), [1, 2, 3, 5, 4]
    with explore(agent, start) as visit:
        page = visit.page
        before, box = weights(page), page.get_by_role("slider").first.bounding_box()
        assert action(page) == 3
        page.mouse.move(box["x"] + 5, box["y"] + box["height"] - 10)
        page.mouse.down()
        page.mouse.move(box["x"] + 5, box["y"] + 2, steps=4)
        page.mouse.up()
        page.mouse.move(box["x"] + 5, box["y"] + box["height"] - 10)  # no longer dragging
        after = weights(page)
        assert after.argmax() == 0
        np.testing.assert_allclose(after[1:], before[1:] * (1 - after[0]) / (1 - before[0]))
        assert action(page) == fold(agent).logits_given(agent.adapter.encode(start), after[None, None]).argmax() == 0
        assert "a wrong swap. Before your edit it chose 5 and 4." in page.locator(".chosen").inner_text()

        # The edit lasts for one swap. Undoing that swap is then no loop.
        page.get_by_role("button", name="Step").click()
        assert items(page) == [2, 1, 3, 5, 4]
        for state in agent.sort([2, 1, 3, 5, 4]).states[1:]:
            page.get_by_role("button", name="Step").click()
            assert items(page) == state


def test_it_works_by_keyboard_alone(explore):
    agent, start = si.reference_agent(4), [4, 3, 2, 1]
    states = agent.sort(start).states
    with explore(agent) as visit:
        page = visit.page

        def press(*keys):
            for key in keys:
                page.keyboard.press(key)

        press("Tab", "ControlOrMeta+a")
        page.keyboard.type("4 3 2 1")
        press("Enter")
        assert items(page) == states[1]
        press("Tab", "Tab", "Tab", "Tab", "Space")  # Step
        assert items(page) == states[2]
        press("Shift+Tab", "Enter", "Enter")  # Back
        assert items(page) == start
        before = weights(page)
        press("Tab", "Tab", "Tab", "Tab", "Tab", "ArrowUp")  # the third weight
        assert weights(page)[2] == pytest.approx(before[2] + 0.01)
        press("End")
        assert action(page) == 2 != agent.act(start)
        press("Tab", "Tab", "Enter")  # Restore attention
        np.testing.assert_array_equal(weights(page), before)


def test_each_agent_moves_and_is_judged_on_its_own_task(explore):
    rotate_or_swap = [[1, 2, 3, 4, 0], [1, 0, 2, 3, 4]]
    agents = [
        random_agent(task=si.SwapTask(5, moves), scale=3) for moves in ("adjacent", "any", "prefix", rotate_or_swap)
    ]
    sequences = si.permutations(5)[::2]
    with explore(agents) as visit:
        shown = typed(visit.page, sequences)
        visit.page.get_by_role("button", name="Step").first.click()
        reached = [items(visit.page, panel) for panel in range(len(agents))]
    assert reached == [agent.sort(sequences[-1]).states[1] for agent in agents]
    for agent, panels in zip(agents, zip(*shown, strict=True), strict=True):
        actions = agent.act(sequences)
        assert [panel["action"] for panel in panels] == actions.tolist()
        correct = agent.task.correct(sequences)[np.arange(len(actions)), actions]
        assert 0 < correct.mean() < 1
        assert ["a correct" in panel["verdict"] for panel in panels] == correct.tolist()
        assert all(bool(panel["largest"]) == (agent.task.swaps is not None) for panel in panels)
        for panel, course in zip(panels, agent.sort(sequences), strict=True):
            loop = [] if course.sorted else course.states[course.states.index(course.states[-1]) : -1]
            assert panel["loop"] == loop[:6]


def test_on_a_noisy_task_the_agent_acts_on_what_it_is_shown_to_see(explore):
    agent = random_agent(task=si.SwapTask(5, noise=0.5, hidden=0.25), scale=3)
    states = np.tile(si.permutations(5), (2, 1))
    with explore(agent) as visit:
        visit.page.evaluate("let s = 1; Math.random = () => (s = (s * 48271) % 2147483647) / 2147483647; null")
        panels = [panel for (panel,) in typed(visit.page, states)]
    seen = np.array([[5 if item == "?" else int(item) for item in panel["seen"]] for panel in panels])
    actions = agent.policy()(seen).argmax(axis=1)
    assert [panel["action"] for panel in panels] == actions.tolist()
    correct = agent.task.correct(states)[np.arange(len(states)), actions]
    assert ["a correct" in panel["verdict"] for panel in panels] == correct.tolist()
    assert [(seen == 5).mean(), (seen == states).mean()] == pytest.approx([0.25, 0.75 * (0.5 + 0.5 / 5)], abs=0.05)
    assert not any(panel["loop"] for panel in panels)


def test_a_loop_is_told_at_once_and_each_rule_stands_beside_the_choice(explore):
    agents, start = [si.load("agent-narrow"), si.load("agent-unordered")], [3, 1, 2, 6, 5, 4]
    states = agents[0].sort(start).states
    with explore(agents, start, rules=True) as visit:
        page = visit.page
        assert page.locator(".verdict .rule").all_inner_texts() == [
            f"Rule: {si.explain(agent).headline}." for agent in agents
        ]
        loops = page.locator(".loop").all_inner_texts()
    assert loops[0].startswith("Left to itself it never sorts")
    assert loops[0].splitlines()[1:] == [" ".join(map(str, each)) for each in states[states.index(states[-1]) : -1]]
    assert loops[1] == ""


def test_back_undoes_the_step_of_the_agent_that_made_it(explore):
    agents, start = [si.reference_agent(4), si.reference_agent(4)], [1, 2, 4, 3]
    with explore(agents, start) as visit:
        page = visit.page
        step, back = (page.get_by_role("button", name=name) for name in ("Step", "Back"))
        page.get_by_role("slider").nth(4).press("End")  # the second agent now goes wrong, and takes longer
        course = [[items(page, 0), items(page, 1)]]
        while step.is_enabled():
            step.click()
            course.append([items(page, 0), items(page, 1)])
        assert len(course) == 4
        assert course[1] == [[1, 2, 3, 4], [2, 1, 4, 3]]
        for earlier in course[-2::-1]:
            back.click()
            assert [items(page, 0), items(page, 1)] == earlier


@on_both_screens
def test_back_undoes_one_action_whether_a_step_or_an_edit(explore, screen):
    with explore(si.reference_agent(5), [5, 4, 3, 2, 1], **screen) as visit:
        page, bar = visit.page, visit.page.get_by_role("slider").nth(2)
        step, back, restore = (page.get_by_role("button", name=name) for name in ("Step", "Back", "Restore"))

        def drag():
            bar.hover()
            page.mouse.down()
            page.mouse.move(bar.bounding_box()["x"] + 5, bar.bounding_box()["y"] + 2, steps=3)
            page.mouse.up()

        def state():
            return items(page), weights(page).tolist()

        course = []
        for act in (lambda: bar.press("PageUp"), step.click, drag, restore.click, lambda: bar.press("End"), step.click):
            course.append(state())
            act()
            assert state() != course[-1]
            if weights(page)[2] == 0.999:
                bar.press("End")  # this changes nothing, and so is nothing to undo
        for earlier in reversed(course):
            back.click()
            assert state() == earlier
        assert back.is_disabled()


@on_both_screens
def test_the_scroll_keys_never_edit_a_weight_that_is_off_the_screen(explore, screen):
    with explore(si.reference_agent(5), height=300, **screen) as visit:
        page, bar = visit.page, visit.page.get_by_role("slider").first
        before = weights(page)
        bar.press("End")
        page.get_by_role("button", name="Restore").click()
        page.keyboard.press("ArrowUp")
        np.testing.assert_array_equal(weights(page), before)
        bar.focus()
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        page.keyboard.press("End")
        expect(bar).not_to_be_focused()
        np.testing.assert_array_equal(weights(page), before)


@on_both_screens
def test_each_agent_has_a_step_button_on_the_screen_with_its_sequence_and_choice(explore, screen):
    agents = [random_agent(6, n_heads=3, d_head=4), *[si.reference_agent(6)] * 3]
    with explore(agents, [6, 5, 4, 3, 2, 1], **screen) as visit:
        page = visit.page
        steps = page.get_by_role("button", name="Step")
        tops = [step.bounding_box()["y"] for step in steps.all()]
        for result in page.locator(".chosen, .cell:last-child > .item").all():
            box = result.bounding_box()
            assert any(0 < box["y"] + box["height"] - top < 350 for top in tops)
        steps.last.click()
        assert items(page, 3) == agents[3].sort([6, 5, 4, 3, 2, 1]).states[1]


@on_both_screens
def test_of_many_moves_the_largest_gap_is_drawn_and_labelled_as_the_words_name_it(explore, screen):
    sequences = 10 * (si.permutations(8, samples=20) + 1)
    with explore(random_agent(task=si.SwapTask(8, "any")), **screen) as visit:
        panels = [panel for (panel,) in typed(visit.page, sequences)]
    for panel, sequence in zip(panels, sequences, strict=True):
        assert len(panel["largest"]) == 1
        gap, choice = (label.replace(", ", " and ") for label in panel["marked"])
        assert panel["prediction"] == f"The largest gap predicts {gap}."
        assert choice == " and ".join(map(str, sequence[si.SwapTask(8, "any").swaps[panel["action"]]]))
        assert choice in panel["verdict"]


@on_both_screens
@pytest.mark.slow
def test_every_item_and_number_is_in_view(browser, tmp_path, screen):
    report, long_numbers = Page("Explorers"), [-123456.789, 1e-7, 2**53, 0.1 + 0.2, 5, 1000000]
    for length, sequence in [(6, long_numbers), (16, None)]:
        agents = {
            "n" * 80: si.reference_agent(length),
            "any swaps": random_agent(task=si.SwapTask(length, "any", hidden=0.1)),
        }
        report.view(si.views.explorer(agents, sequence=sequence, rules=False))
    with browser.open(report.save(tmp_path / "explorers.html"), **screen) as visit:
        assert visit.page.locator(".item").count() == 2 * (6 + 16)
        assert visit.layout_faults() == []


def test_scrolling_never_edits_and_a_tap_does(explore):
    with explore([si.reference_agent(6)] * 3, **PHONE) as visit:
        page = visit.page
        before, bar = weights(page), page.get_by_role("slider").nth(6)
        assert visit.swipe_up(bar) > 50
        bar.hover()
        page.mouse.wheel(0, 100)
        np.testing.assert_array_equal(weights(page), before)
        bar.tap(position={"x": 5, "y": 5})
        assert weights(page)[6] > before[6]


@pytest.mark.parametrize(
    ("agents", "sequence", "message"),
    [
        ([], None, "at least one agent"),
        ([si.reference_agent(4), si.reference_agent(5)], None, "Agent 1 sorts 4, Agent 2 sorts 5"),
        ({"deep": random_agent(n_layers=2)}, None, "'deep' cannot be folded: it has 2 layers"),
        (si.Agent.from_policy(np.diff, task=si.SwapTask(3)), None, "it is a function.*views.episode shows any"),
        (si.reference_agent(3), [1, 1, 2], "1 appears twice"),
        (si.reference_agent(3), [1, 2, np.inf], "finite"),
        (si.reference_agent(3), [[1, 3, 2], [3, 2, 1]], "one sequence, but got 2"),
    ],
)
def test_refusals(agents, sequence, message):
    with pytest.raises(ValueError, match=message):
        si.views.explorer(agents, sequence=sequence)
