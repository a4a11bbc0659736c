"""Driving the population's updates: eagerly on most devices, and as a replayed graph on CUDA."""

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sortinterp.models.folding import architecture_obstacle
from sortinterp.training.ppo.engines import Checkpoint
from sortinterp.training.ppo.runs import AgentRun
from sortinterp.training.ppo.torch_engine.population import Layout, Population
from sortinterp.training.ppo.torch_engine.update import Updater

_HOST_BYTES = 2**30  # for all the populations that train at once on a CPU
_CPU_POPULATION = 64  # a larger one is no faster there, and a killed sweep would lose more
_CAPTURING = threading.Lock()  # CUDA allows one capture at a time in a process


class TorchEngine:
    """Trains runs that differ only in their seeds, as one batch on their device."""

    def __init__(self, runs: Sequence[AgentRun], starts: Sequence[Checkpoint], pause: Callable[[], None]) -> None:
        self._device = torch.device(runs[0].device)
        with torch.inference_mode(False):
            self.updater = Updater(runs, self._device)
            self.population = Population.of(starts, self.updater.layout, self._device)
            self._rate = torch.zeros((), dtype=torch.float32, device=self._device)
            self._update = self._captured() if self._device.type == "cuda" else self._eager
        self.updater.pause = pause

    def _eager(self) -> Float[Tensor, "agent measure"]:
        return self.updater.update(self.population, self._rate)

    def _captured(self) -> Callable[[], Float[Tensor, "agent measure"]]:
        """An update launches thousands of tiny kernels. As a graph, it costs one launch."""
        with _CAPTURING, torch.cuda.device(self._device):
            # Libraries set themselves up on first use, which a capture forbids, so a copy is updated beforehand.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.updater.update(Population(*(tensor.clone() for tensor in self.population)), self._rate)
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                measures = self._eager()

        def replay() -> Float[Tensor, "agent measure"]:
            with torch.cuda.device(self._device):
                graph.replay()
                return measures.clone()

        return replay

    def advance(self, learning_rates: Float[np.ndarray, " updates"]) -> Float[np.ndarray, "agents updates measure"]:
        measures = []
        with torch.inference_mode(False):
            for rate in torch.tensor(learning_rates, dtype=torch.float32, device=self._device):
                self._rate.copy_(rate)
                measures.append(self._update())
            # A last step can leave weights that are finite, but too large to run.
            measures[-1] = measures[-1].masked_fill(~self.updater.can_run(self.population), math.nan)
        return torch.stack(measures, dim=1).cpu().numpy()

    def checkpoints(self) -> list[Checkpoint]:
        return self.population.checkpoints(self.updater.layout)


def population_limit(run: AgentRun, workers: int) -> int:
    """How many agents like `run` may train in one batch, while `workers` such batches share the device."""
    shape, settings, length = run.architecture, run.settings, run.architecture.n_ctx
    if architecture_obstacle(shape) is None:
        sample_floats = 16 * length * (shape.n_heads + 1)
    else:
        sample_floats = 2 * (shape.n_layers + 1) * shape.activation_floats(length)
    # Weights, moments, gradient and the checkpoints' copies; a minibatch's graph; the rollout, in int64; the history.
    floats = (10 + 2 * len(run.snapshots)) * sum(Layout(shape).sizes) + settings.minibatch_size * sample_floats
    floats += settings.batch_size * (16 * length + 8 * settings.update_epochs + 32) + 32 * settings.updates(run.steps)
    device = torch.device(run.device)
    budget = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _HOST_BYTES
    fitting = max(1, budget // workers // (4 * floats))
    return int(min(fitting, _CPU_POPULATION if device.type == "cpu" else math.inf))
