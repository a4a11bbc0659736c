import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformer_lens import HookedTransformer

import sortinterp as si
from sortinterp.explanations.fitting import Linear
from sortinterp.explanations.habits import meaning
from tests.helpers import random_agent
from tests.sizes import sized

ORDERS = {
    "first": lambda left, right: -np.arange(left.shape[1]) + 0 * left,
    "last": lambda left, right: np.arange(left.shape[1]) + 0 * left,
    "greatest left item": lambda left, right: left,
    "least left item": lambda left, right: -left,
    "greatest right item": lambda left, right: right,
    "least right item": lambda left, right: -right,
    "greatest difference": lambda left, right: left - right,
    "least difference": lambda left, right: right - left,
}
ROTATE = [[1, 0, 2, 3, 4], [1, 2, 3, 4, 0], [4, 0, 1, 2, 3]]


def rule(name, task):
    left, right = task.swaps.T
    return lambda x: np.where(task.correct(x), ORDERS[name](x[:, left], x[:, right]), -99)


@pytest.mark.parametrize("moves", ["adjacent", "any"])
@pytest.mark.parametrize("name", ORDERS)
def test_a_named_rule_is_explained_as_itself(name, moves):
    task = si.SwapTask(5, moves)
    found = si.explain(si.Agent.from_policy(rule(name, task), task=task))
    best = "selection sort by least" if (name, moves) == ("least right item", "any") else name  # they are one rule
    assert (found.best, found.ladder.set_index("name").agreement[name], len(found.failures)) == (best, 1, 0)
    assert "votes" not in found.sources


def selection_sort(x, positions):
    for i in positions:
        if x[i] != i:
            return i, x.index(i)


def cycle_sort(x):
    for start in range(len(x)):
        if (place := sum(item < x[start] for item in x)) != start:
            return start, place


@pytest.mark.parametrize(
    ("name", "first_swap"),
    [
        ("selection sort by least", lambda x: selection_sort(x, range(5))),
        ("selection sort by greatest", lambda x: selection_sort(x, range(4, -1, -1))),
        ("cycle sort", cycle_sort),
    ],
)
def test_a_textbook_sort_is_called_by_its_name(name, first_swap):
    task = si.SwapTask(5, "any")

    def scores(batch):
        return [(task.swaps == sorted(first_swap(x) or (0, 1))).all(axis=1) for x in batch.tolist()]

    found = si.explain(si.Agent.from_policy(scores, task=task))
    assert (found.best, found.ladder.agreement[0]) == (name, 1)
    assert name in found.headline
    space = {}
    exec(found.source(), space)
    assert "swaps the items at positions LEFT[a] and RIGHT[a]" in space["run"].__doc__
    assert list(zip(space["LEFT"], space["RIGHT"], strict=True)) == list(map(tuple, task.swaps.tolist()))


def second_descent(x):
    descents = [a for a in range(len(x) - 1) if x[a] > x[a + 1]] or [0]
    return descents[:2][-1]


def test_a_users_rule_joins_the_ladder():
    agent = si.Agent.from_policy(lambda batch: np.eye(5)[list(map(second_descent, batch))], task=si.SwapTask(6))
    found = si.explain(agent, rules={"second": second_descent, "spoils its input": lambda x: x.sort() or 0})
    rows = found.ladder.set_index("name")
    assert (found.best, rows.agreement["second"], rows.sorted_share["second"]) == ("second", 1, 1)
    assert rows.agreement["spoils its input"] == np.mean(agent.act(found.inputs) == np.zeros(1))
    assert "your rule 'second'" in found.headline
    assert "your rule" in si.views.explanation(found).html()
    with pytest.raises(ValueError, match="your own function"):
        found.source()


@pytest.mark.parametrize(
    ("rules", "error", "words"),
    [
        ([second_descent], TypeError, "a function for each name"),
        ({"first": second_descent}, ValueError, "already names"),
        ({"mine": lambda x: 3}, ValueError, "the action of the rule 'mine'"),
        ({"mine": lambda x: (0, 1)}, (TypeError, ValueError), "the action of the rule 'mine'"),
        ({"mine": lambda x: x[9]}, IndexError, "came from the rule 'mine'"),
    ],
)
def test_a_faulty_rule_is_named(rules, error, words):
    with pytest.raises(error, match=words):
        si.explain(si.reference_agent(4), rules=rules)


@pytest.mark.parametrize(("tilt", "side", "other"), [(0.8, "right", "left"), (-1.3, "left", "right")])
def test_the_sentences_say_which_way_a_policy_was_built_to_lean(tilt, side, other):
    task = si.SwapTask(7)
    agent = si.Agent.from_policy(
        lambda x: np.where(task.correct(x), tilt / 2 * np.arange(6) - np.diff(x), -9), task=task
    )
    opening = si.explain(agent, agreement=0.95).sentences[0]
    assert "mostly swaps the neighbours with the largest drop" in opening
    assert f"favours swaps on the {side}" in opening
    assert f"on the {other}" not in opening


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ([0, 1.1, 2, 3.2, 4.1, 5.3], "in their true order and about evenly spaced"),
        ([0, 1, 1.1, 1.2, 2, 5], "sees the items 1 to 3 as close together and treats the step from 4 to 5"),
    ],
)
def test_the_sentences_read_the_keys_that_a_policy_was_built_with(key, words):
    weights, bias = np.array([1, 3, 0.5, 2, 1.3]), np.array([0.5, 0, 0.3, -0.5, 0])
    agent = si.Agent.from_policy(lambda x: -np.diff(np.array(key)[x]) * weights + bias, task=si.SwapTask(6))
    assert words in " ".join(si.explain(agent, agreement=0.995).sentences)


@pytest.mark.parametrize(
    ("bias", "words"),
    [([0, 0, 0, 0, 0], "evenly spaced."), ([0, -3, 0, 3, 0], "3 and 4 most, and the swap of positions 1 and 2 least")],
)
def test_the_numbers_say_which_move_has_a_head_start_in_any_gauge(bias, words):
    readout, shift = np.eye(6, 5) - np.eye(6, 5, -1), np.arange(5.0) * 4  # the keys' sum is constant, so this cancels
    for fit_readout, fit_bias in [(readout, bias), (readout + shift + np.arange(6)[:, None], bias - 15 * shift)]:
        fit = Linear(np.arange(6.0)[None], fit_readout, np.array([fit_bias], float))
        assert words in meaning(si.SwapTask(6), fit, si.permutations(6))


def test_the_sentences_read_the_scores_that_a_policy_was_built_with():
    task, right, bias = si.SwapTask(6), np.array([2, 0, 8, 4, 6, 0]), np.array([0, 3, 0.1, 0.2, 0.3])
    agent = si.Agent.from_policy(lambda x: np.where(task.correct(x), right[x[:, 1:]] + bias, -9), task=task)
    text = " ".join(si.explain(agent).sentences)
    assert "is its right item (2 scores most and 1 least), and then where it is (the swap of positions 1 and 2" in text


def test_a_narrow_and_a_wide_agent_are_told_apart_and_the_share_is_the_ladders():
    narrow, wide = (si.explain(si.load(name)) for name in ("agent-narrow", "agent-wide"))
    assert "least misplaced item" in " ".join(narrow.sentences)
    assert "about evenly spaced" in wide.sentences[1]
    assert "3 and 4 as close together and treats the step from 4 to 5 as" in narrow.sentences[2]
    inputs, changed = si.permutations(6), []
    for item in range(5):  # so exchanging 3 and 4 changes its own move less often than other neighbours do
        exchanged = inputs + (inputs == item) - (inputs == item + 1)
        changed.append(np.mean(narrow.model.logits(inputs).argmax(1) != narrow.model.logits(exchanged).argmax(1)))
    assert changed[3] < np.mean(changed)
    share = wide.ladder.set_index("name").agreement["greatest difference"]
    assert f"largest drop ({share:.1%} of inputs" in wide.sentences[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", sized(list(ORDERS), ["least difference"]))
def test_a_transformer_that_imitates_a_named_rule_is_explained_by_it(name):
    task, inputs = si.SwapTask(5), si.permutations(5)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = HookedTransformer(si.agent_config(5, 32, n_layers=2, n_heads=2, d_head=16))
    tokens, moves = torch.tensor(inputs), torch.tensor(rule(name, task)(inputs).argmax(axis=1))
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(300):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens)[:, -1], moves).backward()
        optimiser.step()
    assert si.explain(model).best == name


@pytest.mark.parametrize("seed", range(4))
def test_an_untrained_agent_gets_no_short_description(seed):
    found = si.explain(si.train_agent(si.agent_config(6, 32), steps=0, seed=seed))
    assert found.best == "votes"
    assert "No short description" in repr(found)


def test_a_random_table_of_correct_moves_gets_no_description_and_agrees_as_the_null_says():
    task, generator = si.SwapTask(7), np.random.default_rng(0)
    inputs = si.permutations(7)
    table = dict(zip(map(bytes, inputs), generator.random((len(inputs), 6)) + task.correct(inputs), strict=True))
    found = si.explain(si.Agent.from_policy(lambda x: [table[bytes(row)] for row in x], task=task))
    assert found.best is None
    rules = found.ladder[found.ladder.numbers == 0]
    np.testing.assert_allclose(rules.agreement, rules.agreement_null, atol=0.04)
    assert "follows no simple rule" in found.sentences[1]
    assert "end in the token" not in " ".join(found.sentences)  # the table has no such pattern
    with pytest.raises(ValueError, match="no description fits"):
        found.source()
    assert len(found.failures) == round((1 - found.ladder.agreement.max()) * len(found.inputs))


@pytest.mark.parametrize(
    "fields",
    [{}, {"moves": "any"}, {"moves": "prefix"}, {"moves": ROTATE}, {"noise": 0.1}, {"moves": "any", "hidden": 0.2}],
    ids=str,
)
def test_agreement_is_what_each_source_gives_in_a_fresh_interpreter(fields):
    task = si.SwapTask(5, **fields)
    agent = random_agent(5, scale=3, task=task, d_vocab=task.n_tokens, d_vocab_out=task.n_actions)
    found = si.explain(agent)
    runner = """
import json, sys
sources, inputs = json.load(sys.stdin)
spaces = [{} for _ in sources]
print(json.dumps([exec(source, space) or list(map(space["run"], inputs)) for source, space in zip(sources, spaces)]))
"""
    sources = [found.source(name) for name in found.ladder.name]
    assert not any("import" in source for source in sources)
    given = json.dumps([sources, found.inputs.tolist()])
    moves = json.loads(subprocess.check_output([sys.executable, "-I", "-S", "-c", runner], input=given, text=True))
    with torch.no_grad():
        own = agent.model.double()(torch.tensor(found.inputs))[:, -1].argmax(dim=1).numpy()
    assert found.ladder.agreement.tolist() == (np.array(moves) == own).mean(axis=1).tolist()
    assert (found.ladder.name.iloc[-1], found.ladder.agreement.iloc[-1]) == ("votes", 1)
    if not task.is_noisy:
        accuracy = task.correct(found.inputs)[np.arange(len(own)), np.array(moves)].mean(axis=1)
        assert found.ladder.accuracy.tolist() == accuracy.tolist()
        assert (accuracy[found.ladder.numbers == 0] == 1).all()


def sorts(run, task, start):
    state, visited = tuple(start), set()
    while state not in visited and list(state) != sorted(state):
        visited.add(state)
        state = tuple(state[position] for position in task.table[run(state)])
    return list(state) == sorted(state)


def program(found, name=None):
    space = {}
    exec(found.source(name), space)
    return space["run"]


@pytest.mark.parametrize("name", ["agent-wide", "agent-typical", "agent-any-swaps"])
def test_the_program_of_a_perfect_agent_sorts_every_input(name):
    agent = si.load(name)
    found = si.explain(agent)
    assert found.best != "votes"
    run = program(found)
    assert all(sorts(run, agent.task, start) for start in si.permutations(6).tolist())


def test_sorted_share_is_what_each_source_sorts_and_must_be_near_the_agents():
    agent = si.load("agent-narrow")
    found = si.explain(agent, agreement=0.7)
    own = np.mean([episode.sorted for episode in agent.sort(found.inputs)])
    for row in found.ladder.itertuples():
        run = program(found, row.name)
        share = np.mean([sorts(run, agent.task, start) for start in found.inputs.tolist()])
        assert (row.sorted_share, row.agent_sorted_share) == (share, own)
        assert row.fits == (row.agreement >= 0.7 and abs(share - own) <= 0.05)
    assert not found.ladder.set_index("name").fits["weighted rule"]  # it agrees often enough, but always sorts


def test_visited_agreement_counts_every_step_of_the_agents_episodes():
    task = si.SwapTask(5)
    agent = si.Agent.from_policy(rule("greatest difference", task), task=task)
    found = si.explain(agent)
    visited = np.array([state for episode in agent.sort(found.inputs) for state in episode.states[:-1]])
    row = found.ladder.set_index("name").loc["first"]
    assert row.visited_agreement == np.mean(task.correct(visited).argmax(axis=1) == agent.act(visited))
    assert row.visited_agreement_null == pytest.approx(np.mean(1 / task.correct(visited).sum(axis=1)))


def test_a_policy_that_sorts_nothing_gets_no_rule():
    task = si.SwapTask(7)

    def wrong_at_the_last_step(x):
        return np.where(task.distance(x)[:, None] == 1, ~task.correct(x), task.correct(x))

    found = si.explain(si.Agent.from_policy(wrong_at_the_last_step, task=task))
    assert found.ladder.agreement.max() > 0.99
    assert found.best is None
    assert "has not learnt to sort" in found.headline
    assert "agreement" not in found.headline


def test_the_headline_says_when_a_description_fits_an_agent_that_sorts_few_starts():
    never_swaps_the_first_two = si.Agent.from_policy(lambda x: -np.diff(x) - [99, 0, 0, 0, 0, 0], task=si.SwapTask(7))
    found = si.explain(never_swaps_the_first_two)
    assert found.best == "local"
    assert found.ladder.agent_sorted_share[0] == pytest.approx(1 / 7, abs=0.05)
    assert found.headline.startswith("This agent sorts only 1")


def test_a_linear_policy_is_recovered_where_no_named_rule_fits():
    key, weights, bias = np.arange(7) ** 1.5, np.array([1, 3, 0.3, 2, 0.2, 1]), np.array([1, 0, 0.5, -1, 0.3, 0])
    agent = si.Agent.from_policy(lambda x: -np.diff(key[x]) * weights + bias, task=si.SwapTask(7))
    found = si.explain(agent, agreement=0.98)
    assert found.best == "local"
    space = {}
    exec(found.source(), space)
    np.testing.assert_allclose(space["KEY"], key / key[-1] * 6, atol=0.1)


def test_the_sentences_say_where_a_rule_fails_and_when_its_fit_may_be_luck():
    task = si.SwapTask(7)
    first, last = rule("first", task), rule("last", task)
    found = si.explain(
        si.Agent.from_policy(lambda x: np.where(x[:, -1:] == 3, last(x), first(x)), task=task), agreement=0.8
    )
    assert found.best == "first"
    assert "more often on inputs that end in the token 3" in " ".join(found.sentences)
    assert "might do as well" not in " ".join(found.sentences)
    assert "might do as well" in " ".join(si.explain(si.reference_agent(3)).sentences)


def test_the_shortest_tasks_and_deep_agents_are_explained():
    assert si.explain(si.reference_agent(2)).best == "first"
    assert si.explain(si.reference_agent(3)).ladder.agreement.max() == 1
    assert si.explain(random_agent(n_layers=2)).best is None


def test_the_page_holds_the_answer_and_the_program_as_text():
    found = si.explain(si.load("agent-typical"))
    page = si.views.explanation(found, "<b>mine</b>").html()
    assert "&lt;b&gt;mine" in page
    assert all(words in page for words in ("def run(sequence)", "Where it fails", "held-out inputs", "The votes"))
    assert si.views.ladder(found).data[0].x.tolist() == found.ladder.agreement.tolist()
