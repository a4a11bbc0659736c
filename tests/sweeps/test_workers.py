"""Sweeps in real processes: killed, interrupted, side by side, and on a Dask cluster that loses a worker."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import sortinterp as si
from sortinterp import cli
from sortinterp.sweeps.kinds import AGENTS

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

GRID = {"length": 4, "d_model": 8, "steps": 600_000, "seed": range(8)}
OPTIONS = ["--length", "4", "--d-model", "8", "--steps", "600k", "--seeds", "8"]


def models(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


@contextlib.contextmanager
def sweeping(folder, *options):
    script = (  # a test runner in the background would hand down an ignored SIGINT
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from sortinterp.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "sweep", str(folder), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, si.sweep(folder, **GRID).drop(columns="path")


@pytest.fixture
def trained(monkeypatch):
    runs, train = [], AGENTS.train
    monkeypatch.setattr(AGENTS, "train", lambda group, *rest: runs.extend(group) or train(group, *rest))
    return runs


def test_a_killed_sweep_keeps_its_finished_runs_and_the_same_call_ends_it(unbroken, tmp_path, trained):
    with sweeping(tmp_path, *OPTIONS, "--workers", "1"):
        wait_until(lambda: len(models(tmp_path)) >= 2)
    kept = len(models(tmp_path))
    pd.testing.assert_frame_equal(si.sweep(tmp_path, **GRID).drop(columns="path"), unbroken[1])
    assert 0 < len(trained) == 8 - kept
    assert models(tmp_path) == models(unbroken[0])


@pytest.mark.slow
def test_two_processes_share_one_folder_and_its_work(unbroken, tmp_path, trained, monkeypatch):
    train = AGENTS.train

    def train_beside_the_other(group, *rest):
        other.send_signal(signal.SIGCONT)
        wait_until(lambda: len(models(tmp_path)) > len(before))
        return train(group, *rest)

    monkeypatch.setattr(AGENTS, "train", train_beside_the_other)
    with sweeping(tmp_path, *OPTIONS, "--workers", "1") as other:
        wait_until(lambda: models(tmp_path))
        other.send_signal(signal.SIGSTOP)  # until this process trains too, so that neither can do all the work
        os.waitpid(other.pid, os.WUNTRACED)
        before = {file: file.stat().st_ino for file in tmp_path.glob("*.safetensors")}
        runs = si.sweep(tmp_path, workers=1, **GRID)
        after = {file: file.stat().st_ino for file in tmp_path.glob("*.safetensors")}
        assert other.wait(120) == 0
    pd.testing.assert_frame_equal(runs.drop(columns="path"), unbroken[1])
    assert 0 < len(trained) < 8 - len(before)
    assert before.items() <= after.items() == {file: file.stat().st_ino for file in after}.items()  # none written twice
    assert (tmp_path / "results.csv").read_bytes() == (unbroken[0] / "results.csv").read_bytes()


def test_ctrl_c_ends_the_command_with_one_line_and_a_current_table(unbroken, tmp_path):
    with sweeping(tmp_path, "--length", "4", "--d-model", "8", "--steps", "1k,100B", "--workers", "2") as process:
        wait_until(lambda: models(tmp_path))
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.strip()) == (
        130,
        "interrupted: finished runs are saved; the same command goes on.",
    )
    assert pd.read_csv(tmp_path / "results.csv").steps.tolist() == [1000]


def test_an_interrupt_in_a_notebook_leaves_no_thread_training(unbroken, tmp_path, trained):
    def interrupt():
        wait_until(lambda: len(trained) == 2)
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        si.sweep(tmp_path, workers=2, **GRID | {"steps": 10**11})
    signal.signal(signal.SIGUSR1, previous)
    wait_until(lambda: all(thread.name != "sortinterp" for thread in threading.enumerate()))
    assert (len(trained), models(tmp_path), list(tmp_path.glob("*.failed.json"))) == (2, {}, [])


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_the_local_table(unbroken, tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        ThreadPoolExecutor(1) as caller,
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        pids = client.run(os.getpid)
        pending = caller.submit(si.sweep, tmp_path / "a", executor=client, **GRID)
        busy = wait_until(lambda: [worker for worker, tasks in client.processing().items() if tasks])
        assert not pending.done()
        os.kill(pids[busy[0]], signal.SIGKILL)
        runs = pending.result(120)
        assert busy[0] not in client.nthreads()
        status = cli.run(["sweep", str(tmp_path / "b"), *OPTIONS[:-1], "2", "--scheduler", cluster.scheduler_address])
    pd.testing.assert_frame_equal(runs.drop(columns="path"), unbroken[1])
    assert models(tmp_path / "a") == models(unbroken[0])
    assert (status, len(models(tmp_path / "b"))) == (0, 2), capsys.readouterr().err
    assert models(tmp_path / "b").items() <= models(unbroken[0]).items()


def test_an_agent_is_scored_while_another_thread_still_imports_transformer_lens(monkeypatch):
    agent = si.reference_agent(3)
    monkeypatch.setitem(sys.modules, "transformer_lens", types.ModuleType("transformer_lens"))
    assert si.evaluate(agent).accuracy == 1
