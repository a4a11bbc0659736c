"""The state of a supervised run, its optimiser step and its measurements. Importing this module imports torch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.optim.adamw import adamw

from sortinterp.models.network import Network, Weights
from sortinterp.models.protocol import chunks
from sortinterp.models.stacked import FlatWeights, ForwardResult, forward_for
from sortinterp.tasks.sequence import benchmarks
from sortinterp.training.sorters.settings import SorterSettings

POSITIONS = "pos_embed.W_pos"
_MOMENTS = ("first_moment", "second_moment")


def sorting_loss(
    logits: Float[Tensor, "copies batch position value"], tokens: Int[Tensor, "batch position"]
) -> Float[Tensor, " copies"]:
    """The mean cross-entropy of each position against the sorted input."""
    targets = tokens.sort(dim=1).values.expand(len(logits), -1, -1)
    return -logits.log_softmax(dim=-1).gather(-1, targets[..., None]).mean(dim=(1, 2, 3))


def residual_l1(residuals: Sequence[Tensor]) -> Float[Tensor, ""]:
    """The absolute values of the residual stream, summed over layers, batch, positions and dimensions."""
    return torch.stack([residual.abs().sum() for residual in residuals]).sum()


def hoyer(vectors: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch"]:
    """Hoyer's sparsity, whatever the scale: 0 where all entries are equal in size, and 1 where at most one is not 0."""
    root = math.sqrt(vectors.shape[-1])
    sizes = vectors.abs()
    sizes = sizes / sizes.amax(dim=-1, keepdim=True)  # so that squares neither overflow nor underflow
    sparsity = (root - sizes.sum(dim=-1) / sizes.norm(dim=-1)) / (root - 1)
    return sparsity.nan_to_num(1.0).clamp(0, 1)


class Trainer:
    """A sorter's weights as one vector, with AdamW's moments."""

    @torch.inference_mode(False)
    def __init__(
        self, network: Network, settings: SorterSettings, state: Mapping[str, np.ndarray], device: str
    ) -> None:
        self.settings, self.architecture, self.device = settings, network.architecture, device
        self.task = settings.task(self.architecture)
        self._forward = forward_for(network)
        if network.is_built:
            network.module.to(device, print_details=False)  # for its masks
        weights = dict(sorted(network.weights().items()))
        self._fixed = {POSITIONS: weights.pop(POSITIONS)} if settings.one_hot_positions else {}
        self._layout = FlatWeights(weights)
        self._flat = self._layout.flatten(weights).to(device).requires_grad_()
        zeros = np.zeros(len(self._flat))
        self._moments = [torch.tensor(state.get(name, zeros)).to(self._flat.detach()) for name in _MOMENTS]
        self._held_out = self.task.held_out()

    def _run(self, tokens: Int[Tensor, "batch position"]) -> ForwardResult:
        fixed = {name: torch.from_numpy(array).to(self.device)[None] for name, array in self._fixed.items()}
        return self._forward(self._layout.split(self._flat[None]) | fixed, tokens)

    @torch.inference_mode(False)
    def update(self, step: int, batch: Int[np.ndarray, "batch length"]) -> None:
        """Take the optimiser step that follows `step` earlier ones."""
        tokens, settings = torch.from_numpy(batch).to(self.device), self.settings
        with torch.enable_grad():
            logits, residuals = self._run(tokens)
            loss = sorting_loss(logits, tokens)[0]
            if settings.l1:
                loss = loss + settings.l1 * residual_l1(residuals)
            (gradient,) = torch.autograd.grad(loss, self._flat)
        with torch.no_grad():
            if settings.max_grad_norm is not None:
                gradient *= (settings.max_grad_norm / gradient.norm()).clamp(max=1)
            adamw(
                [self._flat], [gradient], self._moments[:1], self._moments[1:], [], [torch.tensor(float(step))],
                foreach=False, amsgrad=False, beta1=0.9, beta2=0.999, eps=1e-8, maximize=False,
                lr=settings.learning_rate, weight_decay=settings.weight_decay,
            )  # fmt: skip

    @torch.no_grad()
    def measure(self) -> dict[str, float]:
        """A row of the history, on the held-out inputs."""
        outputs, sums = [], np.zeros(3)
        for rows in chunks(len(self._held_out), self.architecture.activation_floats(self.task.length), budget=2**21):
            tokens = torch.from_numpy(self._held_out[rows]).to(self.device)
            logits, residuals = self._run(tokens)
            stream = torch.cat(residuals)
            means = [sorting_loss(logits, tokens)[0], stream.abs().mean(), hoyer(stream).mean()]
            sums += len(tokens) * np.array([mean.item() for mean in means])
            outputs.append(logits[0].argmax(dim=-1).cpu().numpy())
        loss, size, sparsity = sums / len(self._held_out)
        summed = self.architecture.n_layers * self.settings.batch_size * self.task.length * self.architecture.d_model
        scores = {name: each.mean() for name, each in benchmarks(self._held_out, np.concatenate(outputs)).items()}
        return {
            "loss": loss,
            "penalty": self.settings.l1 * size * summed,
            **scores,
            "residual_size": size,
            "sparsity": sparsity,
        }

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in (self._flat, *self._moments))

    def weights(self) -> Weights:
        trained = self._layout.split(self._flat.detach().cpu())
        return {name: np.array(tensor.numpy()) for name, tensor in trained.items()} | self._fixed

    def state(self) -> dict[str, np.ndarray]:
        return {name: np.array(moment.cpu().numpy()) for name, moment in zip(_MOMENTS, self._moments, strict=True)}
