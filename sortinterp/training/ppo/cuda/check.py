"""The check that a GPU passes before it trains anything: one update there equals one by autograd on the CPU."""

from __future__ import annotations

import functools

import numpy as np
import torch
from jaxtyping import Float

from sortinterp import checks
from sortinterp.models.configs import agent_architecture
from sortinterp.tasks.inputs import are_permutations
from sortinterp.tasks.permutations import is_sorted
from sortinterp.tasks.swap import SwapTask
from sortinterp.training.common import numbered
from sortinterp.training.ppo.cuda.device import Device, Gpu
from sortinterp.training.ppo.cuda.engine import CudaEngine
from sortinterp.training.ppo.engines import Checkpoint
from sortinterp.training.ppo.runs import AgentRun, plan_run
from sortinterp.training.ppo.torch_engine.engine import TorchEngine
from sortinterp.training.ppo.torch_engine.rollout import Draws, sampler

TOLERANCE = 0.01  # of the size of a change; rounding gives about a thousandth of this


def trial_runs() -> list[AgentRun]:
    """Small runs that between them take every branch: each kind of distance, noise, two heads and odd sizes."""
    short = {"num_steps": 64, "update_epochs": 2, "max_episode_steps": 10, "reward": "shaped"}
    cases: list[tuple[SwapTask, dict[str, int], dict[str, object]]] = [
        (SwapTask(6), {"d_model": 128}, {"num_minibatches": 2}),
        (
            SwapTask(4, "any", noise=0.2, hidden=0.2),
            {"d_model": 10, "n_heads": 2},
            {"num_envs": 9, "num_minibatches": 2},
        ),
        (SwapTask(3, "prefix"), {"d_model": 3}, {"num_envs": 3}),
    ]
    return [
        plan_run(agent_architecture(task=task, **shape), 1, task=task, **short | settings)  # type: ignore[arg-type]
        for task, shape, settings in cases
    ]


def difference(start: Checkpoint, ours: Checkpoint, theirs: Checkpoint) -> float:
    """How far two updates from `start` lie apart, as a share of the change, in the array where that is most."""
    if not np.array_equal(ours.episodes.tokens, theirs.episodes.tokens):
        return np.inf
    shares = []
    for field in ("weights", "first_moments"):
        for before, one, other in zip(*(getattr(each, field) for each in (start, ours, theirs)), strict=True):
            changes = {name: np.linalg.norm(other[name] - before[name]) for name in before}
            floor = 1e-3 * max(changes.values())  # an array that hardly moves is mostly rounding
            shares += [np.linalg.norm(one[name] - other[name]) / (change + floor) for name, change in changes.items()]
    return float(np.max(shares))


def check(device: Device) -> None:
    """Raise unless the device and the torch engine on the CPU agree on an update of each of `trial_runs`."""
    runs = trial_runs()
    starts = [run.start() for run in runs]
    engine = CudaEngine(runs, starts, device)
    history = engine.launch(range(len(runs)), np.array([[run.settings.learning_rate] for run in runs]))()
    for agent, (run, start) in enumerate(zip(runs, starts, strict=True)):
        states, orders = (engine.read(agent, name).astype(np.int64) for name in ("states", "orders"))
        if not (are_permutations(states) and are_permutations(orders)) or is_sorted(states).any():
            raise RuntimeError(f"it does not shuffle properly on {run.task.describe()}")
        measures, reached = _on_the_cpu(run, start, states, orders)
        same_measures = np.allclose(history[agent], measures, rtol=TOLERANCE, atol=1e-3)
        if not (same_measures and difference(start, engine.checkpoint(agent), reached) < TOLERANCE):
            raise RuntimeError(f"its update differs from the CPU's on {run.task.describe()}")


def _on_the_cpu(
    run: AgentRun, start: Checkpoint, states: np.ndarray, orders: np.ndarray
) -> tuple[Float[np.ndarray, "1 measure"], Checkpoint]:
    """The same update by autograd. That engine shuffles in another way, so it is given the device's shuffles."""
    settings, cpu = run.settings, torch.device("cpu")
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        judge = TorchEngine([run], [start], lambda: None)
        choose = sampler(Draws([run.seed], run.task.length, settings, cpu).fractions(judge.population.steps))
        later = torch.from_numpy(states).view(1, -1, settings.num_envs, run.task.length)[:, 1:].transpose(2, 3)
        rate, order = torch.tensor(settings.learning_rate, device=cpu), torch.from_numpy(orders)[None]
        measures = judge.updater.update_with(judge.population, rate, choose, later, order)
    return measures.numpy(), judge.checkpoints()[0]


def checked_gpu(device: str) -> Device | None:
    """The kernel on this GPU. If it cannot be built there, or fails `check`, a warning and None.

    Raises:
        RuntimeError: If the check crashed on the GPU, which no engine can then use in this process.
    """
    found = _tried(numbered(device))
    if not isinstance(found, str):
        return found
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise RuntimeError(
            f"the fused CUDA kernel crashed on {device} ({found}), and CUDA cannot recover within a process. "
            'Restart Python, and pass engine="torch" or device="cpu".'
        ) from error
    checks.warn(
        f"the fused CUDA kernel cannot be used on {device} ({found}), so the much slower torch engine trains "
        'there instead. device="cpu" may be faster; engine="torch" silences this warning.'
    )
    return None


@functools.cache
def _tried(device: str) -> Device | str:
    try:
        check(gpu := Gpu(device))
    except ImportError:
        major = (torch.version.cuda or "12").split(".")[0]
        return f'it needs NVIDIA\'s bindings: run pip install "cuda-bindings=={major}.*", and restart Python'
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return gpu
