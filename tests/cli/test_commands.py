import json
import os
import shlex
import signal
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import sortinterp as si
from sortinterp import cli
from sortinterp.cli import commands
from sortinterp.models.configs import agent_architecture
from sortinterp.training.ppo.settings import PPOSettings
from tests.helpers import random_agent
from tests.sorter_helpers import random_on, random_sorter


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a hand-built agent, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    si.reference_agent(3).save("agent.safetensors")
    return lambda line: (cli.run(shlex.split(line)), *capsys.readouterr())


def test_help_imports_nothing_slow():
    script = (
        "import sys; from sortinterp.cli import run; run(['--help']); run(['sweep', '--help']);"
        "sys.exit(str(sys.modules.keys() & {'torch', 'pandas', 'numba', 'scipy', 'plotly', 'rich'} or '') or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(f"--{name.replace('_', '-')}" in done.stdout for name in PPOSettings.names())


def test_train_gives_the_agent_of_the_library_and_goes_on_from_it(run):
    line = "train --length 4 --d-model 8 --seed 3 --gamma 0.9 --reward shaped --steps 2k --snapshots 0 1k --out a/b"
    status, out, _ = run(line)
    assert (status, "accuracy" in out, list(si.load("a/b").snapshots)) == (0, True, [0, 1000])
    assert run("train --from a/b --steps 4,096 --out c")[0] == 0
    expected = si.train_agent(agent_architecture(4, 8), 4096, seed=3, gamma=0.9, reward="shaped")
    np.testing.assert_equal(si.load("c").network.weights(), expected.network.weights())


def test_train_does_not_overwrite_a_file_that_was_not_named(run):
    assert run("train --length 3 --steps 1k --anneal-lr")[0] == 0
    assert si.load("agent-length=3-d_model=32-steps=1000-seed=0-anneal_lr=True.safetensors").length == 3
    assert "name it with --out" in run("train --length 3 --steps 1k --anneal-lr")[2]


def test_evaluate(run):
    assert json.loads(run("evaluate agent.safetensors --json")[1]) == si.evaluate(si.reference_agent(3)).to_dict()
    assert run("evaluate agent.safetensors")[1].strip() == repr(si.evaluate(si.reference_agent(3)))


@pytest.mark.parametrize("sequence", ["3,-1,2.5", "3 -1 2.5", "'[3, -1, 2.5]'", "[3, -1, 2.5]"])
def test_sort(run, sequence):
    expected = (
        "3 -1 2.5   swaps 3 and -1 (positions 0 and 1)\n"
        "-1 3 2.5   swaps 3 and 2.5 (positions 1 and 2)\n"
        "-1 2.5 3   sorted in 2 swaps\n"
    )
    assert run(f"sort agent.safetensors {sequence}") == (0, expected, "")


def test_sort_takes_a_leading_minus_and_says_when_it_loops(run):
    assert run("sort agent.safetensors -1,-2,5")[1].endswith("-2 -1 5   sorted in 1 swap\n")
    random_agent(length=5).save("poor")
    assert "not sorted: in a loop" in run("sort poor 5,4,3,2,1")[1]


def test_sweep_report_and_explore(run, tmp_path):
    status, out, errors = run("sweep --length 3 --d-model 4 8 --seeds 2 --steps 1k --set anneal_lr=false,true runs")
    assert (status, errors) == (0, "")
    table = pd.read_csv("runs/results.csv")
    assert len(table.groupby(["d_model", "seed", "anneal_lr"])) == len(table) == 8
    assert f"{table.query('d_model == 8 and anneal_lr').order.mean():.4f}" in out
    assert run("report runs")[:2] == (0, "Report: runs/report.html\n")
    assert run(f"explore agent.safetensors runs/{table.path[0]} --out page.html")[0] == 0
    assert table.path[0].removesuffix(".safetensors") in (tmp_path / "page.html").read_text()


def test_a_sweep_with_a_failed_run_says_so_and_exits_with_1(run):
    status, out, errors = run("sweep runs --length 3 --steps 4k --learning-rate 1e-3,1e30")
    assert (status, "accuracy" in out) == (1, True)
    assert errors.startswith("warning: 1 of 2 runs failed")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "No such command"),
        ("train --d-modle 4", "--d-model"),
        ("train --steps lots", "steps must be a whole number"),
        ("train --steps -5", "steps must be"),
        ("train --length 65", "from 2 to 64"),
        ("train --d-model 4 8", "use sortinterp sweep"),
        ("train --steps 100B --out .", "is a folder"),
        ("train --steps 100B --out agent.safetensors/a", "is a file"),
        ("train --length 3 --steps 4k --learning-rate 1e30", "diverged"),
        ("train --from agent.safetensors --steps 1k --d-model 4", "keeps its shape"),
        ("train --from agent.safetensors", "needs --steps"),
        ("train --set gamma", "NAME=VALUE"),
        ("train --set task=CartPole-v1", "such as --moves any"),
        ("train --moves 1,0,2", "one moves"),
        ("explore sorter-plain", "Try sortinterp explain"),
        ("evaluate", "MODEL"),
        ("evaluate missing.safetensors", "there is no file"),
        ("evaluate agent", "Did you mean 'agent.safetensors'"),
        ("evaluate .", "is a folder"),
        ("sort agent.safetensors 1,1,2", "twice"),
        ("sort agent.safetensors 1,2", "3"),
        ("sort agent.safetensors 1,b,2", "got 'b'"),
        ("sort agent.safetensors 1,nan,2", "NaN"),
        ("sweep", "name one folder"),
        ("sweep runs --seeds 0", "--seed 0"),
        ("sweep runs --seeds 2 --seed 1", "not both"),
        ("sweep runs --seeds 1000000000", "limit of 100,000"),
        ("sweep runs --workers many", "--workers"),
        ("sweep runs --set gama=1", "Did you mean 'gamma'"),
        ("sweep runs --scheduler ''", "needs an address"),
        ("report runs", "there is no folder"),
        ("report .", "holds no sweep"),
        ("reproduce widht", "Did you mean 'width'"),
        ("explore agent.safetensors --out page.png", ".html"),
    ],
)
def test_a_mistake_is_one_clear_line(run, tmp_path, line, message):
    status, out, errors = run(line)
    assert (status in (1, 2), out, errors.count("\n")) == (True, "", 1)
    assert errors.startswith("error: ")
    assert message in errors
    assert [file.name for file in tmp_path.iterdir()] == ["agent.safetensors"]


def test_a_scheduler_that_does_not_answer(run, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(commands, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, _, errors = run(f"sweep runs --scheduler 127.0.0.1:{deaf.getsockname()[1]}")
    assert (status, errors.count("\n"), "no Dask scheduler answers" in errors) == (1, 1, True)


@pytest.mark.parametrize(
    ("flags", "hint"), [("--steps 1B", True), ("--steps 1M", False), ("--steps 1B --device cpu", False)]
)
def test_a_large_sweep_points_to_an_idle_gpu(run, monkeypatch, flags, hint):
    monkeypatch.setattr(commands, "_has_gpu", lambda: True)
    assert ("--device cuda" in run(f"sweep agent.safetensors {flags}")[2]) == hint  # refused before it trains


def test_repeated_seeds_are_all_trained(run):
    assert run("sweep runs --length 3 --d-model 4 --steps 0 --seeds 0,1 --seeds 5,6")[0] == 0
    assert pd.read_csv("runs/results.csv").seed.tolist() == [0, 1, 5, 6]


@pytest.mark.parametrize(("step", "saved"), [("train_agent", False), ("evaluate", True)])
def test_ctrl_c_in_train_says_whether_the_file_was_replaced(run, monkeypatch, step, saved):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(si, step, interrupt)
    status, out, _ = run("train --length 4 --steps 1k --out agent.safetensors")
    assert (status, "Saved" in out, si.load("agent.safetensors").length == 4) == (130, saved, saved)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("library", ["gymnasium", "typer", "pandas"])
def test_ctrl_c_during_an_import_is_one_line(tmp_path, library):
    (tmp_path / f"{library}.py").write_text(  # found first; like a C extension, it makes another error of the signal
        "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: raise ImportError"
    )
    done = subprocess.run(
        [sys.executable, "-m", "sortinterp.cli", "pretrained"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a runner in the background ignores it
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (130, "interrupted: nothing was saved.\n")


def test_explain_prints_the_rule_and_writes_its_page(run, tmp_path):
    status, out, _ = run("explain agent.safetensors --out page.html")
    assert (status, out) == (0, f"{si.explain(si.reference_agent(3))}\nWrote page.html\n")
    assert "def run(" in (tmp_path / "page.html").read_text()


def test_the_commands_follow_the_task(run):
    assert run("train --length 4 --moves prefix --hidden 0.3 --steps 1k --out a")[0] == 0
    agent = si.load("a")
    assert agent.task == si.SwapTask(4, "prefix", hidden=0.3)
    clean = si.evaluate(agent, task=si.SwapTask(4, "prefix", noise=0.5))
    assert json.loads(run("evaluate a --noise 0.5 --hidden 0 --json")[1]) == clean.to_dict()
    episode = agent.sort([30, 10, 20, 40], seed=4)
    seen = " ".join(["10", "20", "30", "40", "?"][token] for token in episode.observations[0])
    first, *_ = run("sort a 30,10,20,40 --seed 4")[1].splitlines()
    move = ["reverses 30 10", "reverses 30 10 20", "reverses 30 10 20 40"][episode.actions[0]]
    assert first == f"30 10 20 40   sees {seen}   {move}"
    assert run("train --from a --noise 0.1 --steps 1k --out b")[0] == 0
    assert si.load("b").task == si.SwapTask(4, "prefix", 0.1, 0.3)


def test_sort_names_the_items_and_positions_of_any_swap(run):
    run("train --length 4 --moves any --steps 0 --out a")
    before, after, *_ = (line.split() for line in run("sort a 4,3,2,1")[1].splitlines())
    i, j = (place for place in range(4) if before[place] != after[place])
    assert " ".join(before[4:]) == f"swaps {before[i]} and {before[j]} (positions {i} and {j})"


@pytest.mark.slow
def test_a_sweep_over_tasks_prints_and_reports_each_apart(run, tmp_path):
    status, out, _ = run("sweep --length 3 --steps 1k --noise 0 .2 --moves any prefix runs")
    table = si.results("runs")
    assert (status, table.moves.tolist(), table.noise.tolist()) == (0, ["any"] * 2 + ["prefix"] * 2, [0, 0.2] * 2)
    assert all(f"{row.accuracy:.4f} ({row.accuracy_null:.4f})" in out for row in table.itertuples())
    assert "accuracy (baseline)" in out
    assert run("report runs")[0] == 0
    assert "Accuracy against moves, noise" in (tmp_path / "runs/report.html").read_text()


def test_lists_that_are_one_value(run):
    assert run("train --length 3 --moves '[[1,0,2], [1,2,0]]' --steps 0 --out a")[0] == 0
    assert si.load("a").task == si.SwapTask(3, [[1, 0, 2], [1, 2, 0]])
    assert run("train --kind sorter --length 3 --set vocab=2 --set values=a,b --steps 0 --out b")[0] == 0
    assert run("sort b b,a,b")[1].split() == si.load("b")(["b", "a", "b"])


@pytest.mark.parametrize("option", ["--init-scale 1,5", "--vf-coef 2,25", "--kind sorter --set max_grad_norm=1,5"])
def test_a_decimal_comma_never_trains_two_values(run, tmp_path, option):
    status, _, errors = run(f"sweep runs --length 3 --steps 0 {option}")
    assert (status, "one number or several" in errors, (tmp_path / "runs").exists()) == (1, True, False)


@pytest.mark.parametrize("command", ["explain", "explore"])
def test_a_page_never_replaces_that_of_another_model(run, tmp_path, command):
    random_agent(length=3).save("other.safetensors")
    random_agent(length=3, seed=1).save("elsewhere/agent.safetensors")
    assert run(f"{command} agent.safetensors")[0] == 0
    (page,) = tmp_path.glob("*.html")
    content = page.read_bytes()
    assert run(f"{command} other.safetensors")[0] == 0
    assert "name it with --out" in run(f"{command} elsewhere/agent.safetensors")[2]
    assert (page.read_bytes() == content, len(list(tmp_path.glob("*.html")))) == (True, 2)
    assert run(f"{command} elsewhere/agent.safetensors --out {page.name}")[0] == 0
    assert page.read_bytes() != content


def test_redirected_output_is_utf8_whatever_the_code_page(tmp_path):
    si.reference_agent(3).save(tmp_path / "agent")
    done = subprocess.run(
        [sys.executable, "-m", "sortinterp.cli", "explain", "agent", "--out", "0\N{LEFT RIGHT ARROW}1.html"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},  # as Windows sets it for a file or a pipe
        capture_output=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert "Wrote 0\N{LEFT RIGHT ARROW}1.html" in done.stdout.decode()


def test_certify_and_failures_take_both_kinds_of_model(run, tmp_path):
    random_agent(4).save("poor.safetensors")
    sorter = random_sorter()
    sorter.save("sorter.safetensors")
    assert run("certify agent.safetensors --method solver --workers 1")[:2] == (
        0,
        f"{si.certify(si.load('agent.safetensors'), method='solver')}\n",
    )
    assert run("certify sorter.safetensors --time-limit inf")[:2] == (0, f"{si.certify(sorter)}\n")
    out, found = run("failures poor.safetensors")[1], si.failures(random_agent(4))
    items, at = found.errors.sequence[0], found.errors.action[0]
    assert out.startswith(repr(found))
    assert f"{items} swaps {items[at]} and {items[at + 1]} (positions {at} and {at + 1})" in out
    status, out, _ = run("failures sorter.safetensors --samples 100 --seed 1 --out failure.html")
    assert (status, out.startswith(repr(si.failures(sorter, samples=100, seed=1)))) == (0, True)
    assert (tmp_path / "failure.html").exists()
    status, _, error = run("certify sorter.safetensors --method bounds")
    assert (status, 'method="enumeration"' in error) == (1, True)


def test_a_sorter_is_scored_at_each_length(run):
    sorter = random_on(si.SequenceTask(length=4, vocab=9, min_length=2))
    sorter.save("sorter.safetensors")
    printed = json.loads(run("evaluate sorter.safetensors --lengths 2,4 --samples 30 --json")[1])
    scores = si.evaluate(sorter, lengths=[2, 4], samples=30)
    assert printed["lengths"] == {str(length): each.to_dict() for length, each in scores.lengths.items()}


def test_sort_prints_an_answer_that_is_one_label(run):
    sorter = random_on(si.SequenceTask(lambda items: items[0] == items[1], 2, 3, labels=[False, True]))
    sorter.save("sorter.safetensors")
    assert run("sort sorter.safetensors 1 2")[:2] == (0, f"{sorter([1, 2])}\n")
