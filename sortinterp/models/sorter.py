"""The sorter: a bidirectional transformer that reads a sequence and outputs all of it, sorted, in one pass."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.models.adapter import Adapter
from sortinterp.models.architecture import Architecture
from sortinterp.models.configs import MAX_HEADS, MAX_LAYERS, MAX_WIDTH
from sortinterp.models.network import check_finite
from sortinterp.models.protocol import adapted, chunks
from sortinterp.models.trained import TrainedModel
from sortinterp.tasks.inputs import as_batch
from sortinterp.tasks.permutations import checked_length
from sortinterp.tasks.sequence import BENCHMARKS, SortingTask

if TYPE_CHECKING:
    import pandas as pd
    from transformer_lens import HookedTransformerConfig

MAX_VOCAB = 4096
MAX_MLP = 16 * MAX_WIDTH
SPARE_TOKENS = 2  # the paper keeps Tracr's BOS and PAD in the vocabulary, though no input holds them


def sorter_architecture(
    length: int = 10,
    vocab: int = 10,
    *,
    n_layers: int = 3,
    n_heads: int = 1,
    d_model: int = 50,
    d_head: int | None = None,
    d_mlp: int | None = None,
    attn_only: bool = False,
) -> Architecture:
    """What `sorter_config` describes, without the import of TransformerLens."""
    vocab, d_model = _vocab_size(vocab), checks.whole("d_model", d_model, 1, MAX_WIDTH)
    if not checks.flag("attn_only", attn_only):
        d_mlp = 2 * d_model if d_mlp is None else checks.whole("d_mlp", d_mlp, 1, MAX_MLP)
    elif d_mlp is not None:
        raise ValueError(f"an attention-only sorter has no MLP, but d_mlp is {d_mlp!r}. Leave one of the two out.")
    return Architecture(
        n_layers=checks.whole("n_layers", n_layers, 1, MAX_LAYERS),
        n_heads=checks.whole("n_heads", n_heads, 1, MAX_HEADS),
        d_model=d_model,
        d_head=d_model if d_head is None else checks.whole("d_head", d_head, 1, MAX_WIDTH),
        n_ctx=checked_length(length),
        d_vocab=vocab + SPARE_TOKENS,
        d_vocab_out=vocab,
        d_mlp=d_mlp,
        attention_dir="bidirectional",
    )


def _vocab_size(vocab: Any) -> int:
    if isinstance(vocab, range | list | tuple) or np.ndim(vocab) == 1:
        if list(vocab) != list(range(len(vocab))):
            raise ValueError(
                f"vocab is the number of different values, which are 0, 1, 2 and so on. To sort {vocab!r}, pass "
                f"vocab={len(vocab)} here and those values as train_sorter(..., values=...)."
            )
        vocab = len(vocab)
    return checks.whole("vocab", vocab, 2, MAX_VOCAB)


def sorter_config(
    length: int | None = None,
    vocab: int | None = None,
    *,
    n_layers: int | None = None,
    n_heads: int | None = None,
    d_model: int | None = None,
    d_head: int | None = None,
    d_mlp: int | None = None,
    attn_only: bool | None = None,
    like: Any = None,
) -> HookedTransformerConfig:
    """The config of a sorter. The defaults are those of *Interpreting Transformers on a Sorting Task*.

    A config holds the shape alone. Unique values and one-hot positions are settings of `train_sorter`.

    Args:
        length: The number of items, from 2 to 64; 10 by default.
        vocab: The number of different values; 10 by default. The config has two more tokens, for the paper's BOS and
            PAD, which no input holds.
        n_layers: The number of layers; 3 by default.
        n_heads: The number of heads in each layer; 1 by default.
        d_model: The width of the residual stream; 50 by default.
        d_head: The width of each head; `d_model` by default.
        d_mlp: The width of each MLP; twice `d_model` by default.
        attn_only: Whether to leave the MLPs out.
        like: A compiled model or a sorter, whose shape replaces the defaults.

    Example:
        >>> config = si.sorter_config()
        >>> config.n_layers, config.d_model, config.d_mlp, config.attention_dir
        (3, 50, 100, 'bidirectional')
    """
    shape = {} if like is None else _shape_of(like, attn_only)
    given: dict[str, Any] = {
        "length": length,
        "vocab": vocab,
        "n_layers": n_layers,
        "n_heads": n_heads,
        "d_model": d_model,
    }
    given |= {"d_head": d_head, "d_mlp": d_mlp, "attn_only": attn_only}
    if d_mlp is not None:
        shape.pop("attn_only", None)
    return sorter_architecture(**shape | {name: size for name, size in given.items() if size is not None}).to_config()


def _shape_of(model: Any, attn_only: bool | None) -> dict[str, Any]:
    source = adapted(model)
    architecture = source.network.architecture
    shape = {name: getattr(architecture, name) for name in ("n_layers", "n_heads", "d_model", "d_head")}
    shape |= {"attn_only": architecture.d_mlp is None, "d_mlp": None if attn_only else architecture.d_mlp}
    return shape | {"length": source.adapter.max_length, "vocab": len(source.adapter.vocab)}


def sorter_adapter(length: int, values: tuple[Any, ...], unique: bool = False) -> Adapter:
    """The adapter of a sorter whose token and output column i both stand for `values[i]`."""
    tokens = tuple(range(len(values)))
    return Adapter(values, tokens, length, length, tokens, values, distinct=unique)


class Sorter(TrainedModel):
    """A transformer trained to output its input, sorted. Get one from `train_sorter` or `load`.

    Call it on one sequence or a batch, as lists, tuples, arrays or tensors. Its `history` has a row for each step at
    which training was measured.

    Example:
        >>> sorter = si.train_sorter(si.sorter_config(length=3, vocab=4, n_layers=1), steps=150, batch_size=64)
        >>> sorter([3, 0, 3])
        [0, 3, 3]
    """

    kind = "sorter"

    @property
    def length(self) -> int:
        """The number of items that the sorter takes."""
        return self.adapter.max_length

    @property
    def task(self) -> SortingTask:
        """The inputs that it was trained on, as indices into its vocabulary."""
        return SortingTask(self.length, len(self.adapter.vocab), self.adapter.distinct)

    def __call__(self, sequence: Any) -> list[Any]:
        """The likeliest value at each position: a list for one sequence, and a list of lists for a batch."""
        return np.array(self.adapter.output_values, object)[self.logits(sequence).argmax(axis=-1)].tolist()

    def logits(self, sequence: Any) -> Float[np.ndarray, "*batch position value"]:
        """The logit of each value at each position."""
        values, single = as_batch(sequence)
        logits = self.output_logits(self.adapter.encode(values))
        return logits[0] if single else logits

    def output_logits(self, tokens: Int[np.ndarray, "batch position"]) -> Float[np.ndarray, "batch output column"]:
        import torch

        from sortinterp.models.stacked import is_lean, lean_forward

        architecture = self.network.architecture
        if self.network.is_built or not is_lean(architecture):
            return super().output_logits(tokens)
        # Nobody has seen the HookedTransformer yet, so it holds no edit or hook and need not be imported.
        weights = self.network.weights()
        check_finite(weights)
        stack = {name: torch.from_numpy(array)[None] for name, array in weights.items()}
        parts = chunks(len(tokens), architecture.activation_floats(tokens.shape[1]), budget=2**21)
        logits = [lean_forward(architecture, stack, torch.tensor(tokens[rows].copy())).logits[0] for rows in parts]
        return self.adapter.outputs(torch.cat(logits).double().numpy())

    def milestones(self, *, threshold: float = 0.9) -> pd.DataFrame:
        """When each benchmark of the history reached `threshold`.

        Returns:
            A row per benchmark: `first_met` is the first measured step at the threshold or above, and `stays_met`
            the step from which it never fell below it again. Each is missing where there is no such step.
        """
        import pandas as pd

        threshold, history = checks.real("threshold", threshold, 0, 1), self.training.history
        if not history:
            raise ValueError("this sorter has no history. Train one with sortinterp.train_sorter.")
        rows = []
        for name in BENCHMARKS:
            met = history[name] >= threshold
            stays = np.logical_and.accumulate(met[::-1])[::-1]
            rows.append((name, threshold, *(next(iter(history["step"][mask]), None) for mask in (met, stays))))
        table = pd.DataFrame(rows, columns=["benchmark", "threshold", "first_met", "stays_met"])
        return table.astype({"first_met": "Int64", "stays_met": "Int64"})

    def stripped(self) -> Sorter:
        """A copy with the weights and the history alone: a third of the size, but training cannot go on from it."""
        return Sorter(self.network.copy(), self.adapter, dataclasses.replace(self.training, state={}))

    def __repr__(self) -> str:
        shape, training = self.network.architecture, self.training
        fields = f"length={self.length}, vocab={len(self.adapter.vocab)}, n_layers={shape.n_layers}"
        fields += f", d_model={shape.d_model}, steps={training.steps:_}, seed={training.seed}"
        return f"Sorter({fields}" + (f", l1={l1:g})" if (l1 := training.settings.get("l1")) else ")")
