"""How well a model does when each of its weight matrices is cut to a lower rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sortinterp import checks
from sortinterp.probes.evaluation import evaluate
from sortinterp.probes.hooks import probed
from sortinterp.probes.llc.estimate import listed
from sortinterp.probes.weights.compression import WEIGHT_GROUPS

if TYPE_CHECKING:
    import pandas as pd
    import torch

_RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)


def low_rank(
    model: Any, inputs: Any = None, *, ranks: int | Iterable[int] | None = None, weights: str = "all"
) -> pd.DataFrame:
    """Score the model with each weight matrix cut to its largest singular values. The model is then restored.

    Args:
        model: Any model that `evaluate` takes.
        inputs: As in `evaluate`.
        ranks: The ranks to try; unless given, a ladder from 1 to the full rank.
        weights: The matrices to cut: `"attention"`, `"mlp"`, `"embeddings"` (token, position and output) or `"all"`.
            Each head's matrices are cut on their own, and biases are kept.

    Returns:
        A row per rank: `rank`, `energy` (the share of the squared singular values that is kept) and the scores.

    Example:
        >>> si.low_rank(si.reference_agent(length=4), ranks=[0, 5]).accuracy.round(2).tolist()
        [0.52, 1.0]
    """
    import pandas as pd

    mark = WEIGHT_GROUPS[checks.one_of("weights", weights, WEIGHT_GROUPS)]
    matrices = [each for name, each in probed(model).model.named_parameters() if "W_" in name and mark in name]
    if not matrices:
        raise ValueError(f'this model has no {weights} weights. Pass weights="all".')
    full = max(min(matrix.shape[-2:]) for matrix in matrices)
    ladder = [*(rank for rank in _RANKS if rank < full), full] if ranks is None else listed("ranks", ranks)
    rows = []
    for rank in sorted({checks.whole("a rank", rank) for rank in ladder}):
        with _truncated(matrices, rank) as energy:
            rows.append({"rank": rank, "energy": energy} | evaluate(model, inputs).to_dict())
    return pd.DataFrame(rows)


@contextmanager
def _truncated(matrices: Sequence[torch.Tensor], rank: int) -> Iterator[float]:
    """Lend each parameter its truncation. This is done on the model itself, so that the user's hooks still act."""
    import torch

    originals, kept, total = [matrix.data for matrix in matrices], 0.0, 0.0
    try:
        for matrix, original in zip(matrices, originals, strict=True):
            left, values, right = torch.linalg.svd(original.cpu().double(), full_matrices=False)
            kept, total = kept + values[..., :rank].square().sum().item(), total + values.square().sum().item()
            if rank < values.shape[-1]:
                matrix.data = (left[..., :rank] * values[..., None, :rank] @ right[..., :rank, :]).to(original)
        yield kept / total if total else 1.0
    finally:
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.data = original
