"""Circuits from the weights: each head's QK and OV tables and the direct path, by token and by position."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.models.forward import attention_scale
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.activations.norms import Norms
from sortinterp.probes.hooks import as_array, check_stock_weights, head_labels, probed
from sortinterp.probes.inputs import layout_groups
from sortinterp.probes.tables import check_table_size, output_labels, stacked, tidy, with_move_names
from sortinterp.result import Result, Rows, rows_of
from sortinterp.tasks.vocabulary import as_table

Matrix = Float[np.ndarray, "rows columns"]
_PARTS = ("token", "position")
_TABLES = ("qk", "ov", "direct")
_MOST_DRAWN_CELLS = 10_000  # of one head; more would add megabytes to a notebook unasked


@dataclass(frozen=True, eq=False, repr=False)
class Circuits(Result):
    """What each head does with the embeddings. A `part` is `token` or `position`, and a `source` is one of those.

    Attributes:
        qk: `layer`, `head`, `query_part`, `query`, `part`, `source` and `score`. An attention score is the sum of the
            entries for its query's and its source's token and position, up to a constant for each query. The query's
            bias is in its token part. So, for an agent, is the last position, and it has no other query part.
        ov: `layer`, `head`, `part`, `source`, `output` and `logit`: what attending wholly to a source adds to a logit.
        direct: `part`, `source`, `output` and `logit`: what an output position's own token and position add to a
            logit, past all heads. Its third part, `bias`, is what the biases of the heads and the output add.
        summary: For each head, the effective rank of each part of each table, and two cosines. For an agent whose
            moves are swaps, `gap_cosine` is that between the position part of OV and the operator that takes p to
            p[i] - p[j] for each swap. `adjacent_cosine` is the same number, and NaN unless the swaps are adjacent.
    """

    qk: pd.DataFrame
    ov: pd.DataFrame
    summary: pd.DataFrame
    direct: pd.DataFrame

    def matrix(
        self, circuit: str, part: str = "token", *, layer: int = 0, head: int = 0, query_part: str = "token"
    ) -> pd.DataFrame:
        """One part of one head's `"qk"` table (query by source), or of its `"ov"` or the `"direct"` (by output)."""
        circuit = checks.one_of("circuit", circuit, _TABLES)
        table, is_qk = getattr(self, circuit), circuit == "qk"
        wanted = {"layer": layer, "head": head, "part": part, "query_part": query_part}
        for column, value in wanted.items():
            if column in table:
                table = table[table[column] == checks.one_of(column, value, table[column].unique().tolist())]
        rows, columns, values = ("query", "source", "score") if is_qk else ("source", "output", "logit")
        index, header = (pd.Index(table[name].unique().tolist(), name=name) for name in (rows, columns))
        return pd.DataFrame(table[values].to_numpy().reshape(len(index), len(header)), index, header)

    def to_frame(self) -> pd.DataFrame:
        """The three tables as one, a number a row: `circuit`, the columns that label an entry, and `value`."""
        tables = [getattr(self, name).rename(columns={"score": "value", "logit": "value"}) for name in _TABLES]
        kinds = dict.fromkeys(["layer", "head"], "Int64") | dict.fromkeys(["query", "source", "output"], object)
        tables = [table.astype({name: kinds[name] for name in table if name in kinds}) for table in tables]
        whole = stacked("circuit", dict(zip(_TABLES, tables, strict=True)))
        return whole[[*whole.columns.drop("value"), "value"]]

    def _sentences(self) -> list[str]:
        return [
            "Each head's QK and OV circuits, as tables over tokens and positions. See .qk, .ov, .direct and .matrix."
        ]

    def _table(self) -> Rows:
        return rows_of(self.summary.dropna(axis="columns", how="all"))

    def _legend(self) -> str:
        legend = "Each rank is the effective rank of that part of the table."
        if self.summary.gap_cosine.notna().any():
            legend += " A cosine is 1 or -1 if OV scores each swap by the difference in attention at its two positions."
        return legend

    def _has_figure(self) -> bool:
        return len(self.qk) + len(self.ov) <= _MOST_DRAWN_CELLS * len(self.summary)


class Sources(NamedTuple):
    """The labels of a table's rows: each token, and then each position."""

    parts: np.ndarray
    names: np.ndarray
    is_item: np.ndarray

    def items(self, part: str) -> np.ndarray:
        """Which rows are of `part`, without the tokens that are no values and the positions before the first item."""
        return (self.parts == part) & self.is_item


def circuits(model: Any, inputs: Any = None) -> Circuits:
    """Each head's QK and OV tables, and the direct path from the embeddings to the logits, from the weights.

    For one attention-only layer with learned positions, the three give the model's logits: exactly without norms, and
    nearly with them, since a norm is taken at the scale that each token and position usually gives it. The tables
    leave out MLPs, what a head reads of earlier layers' output, and positions that are not learned embeddings. A hook,
    or any other change to the model that its weights and config do not show, is left out with a warning.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        inputs: The sequences on which the norms' scales are measured; the model's standard inputs unless given.

    Example:
        >>> found = si.circuits(si.reference_agent(length=3))
        >>> found.matrix("ov", "position").to_numpy().tolist()
        [[9.0, 0.0], [-9.0, 9.0], [0.0, -9.0]]
        >>> found.summary.adjacent_cosine.round(6).tolist()
        [1.0]
    """
    subject = probed(model)
    check_stock_weights(subject)
    if alteration := subject.network.alteration():
        checks.warn(f"the tables come from the weights, and leave out a change to this model: {alteration}.")
    heads, tables = head_labels(subject), _Tables(subject, inputs)
    sources, queries = tables.sources, tables.queries
    shape = (len(heads), len(sources.names), len(queries.names) + len(subject.adapter.columns))
    check_table_size(shape, 7, "Circuit tables are for models with a small vocabulary and context.")
    qk, ov = (np.array([table(*head) for head in heads]) for table in (tables.qk, tables.ov))
    head_axis = dict(zip(("layer", "head"), np.array(heads).T, strict=True))
    source_axis = {"part": sources.parts, "source": sources.names}
    summaries = [_summary(subject, queries, sources, *each) for each in zip(qk, ov, strict=True)]
    output_axis, (direct_axis, direct) = {"output": output_labels(subject.adapter)}, tables.direct()
    return Circuits(
        qk=tidy([head_axis, {"query_part": queries.parts, "query": queries.names}, source_axis], score=qk),
        ov=with_move_names(tidy([head_axis, source_axis, output_axis], logit=ov), subject),
        summary=pd.DataFrame(head_axis).join(pd.DataFrame(summaries)),
        direct=tidy([direct_axis, output_axis], logit=direct),
    )


def effective_rank(matrix: Matrix, noise: float = 0.0) -> float:
    """The exponential of the entropy of the normalised singular values above `noise`; 0 if there are none."""
    singular = np.linalg.svd(matrix, compute_uv=False)
    shares = singular[singular > noise] / singular[singular > noise].sum()
    return math.exp(-(shares * np.log(shares)).sum()) if len(shares) else 0.0


class _Tables:
    """Follows the embeddings through the weights. Arrays have a row for each of `sources`."""

    def __init__(self, model: AdaptedModel, inputs: Any) -> None:
        self._adapter, self._architecture = adapter, architecture = model.adapter, model.network.architecture
        self._weights = {name.replace("._", "."): each.astype(float) for name, each in model.network.weights().items()}
        has_norms = architecture.normalization_type is not None or architecture.options.get("use_qk_norm")
        batches = [batch for _, batch in layout_groups(model, inputs)] if has_norms or inputs is not None else []
        ids = np.array([*adapter.special_tokens, *adapter.token_ids])
        positions = max((batch.positions for batch in [adapter.layout(), *batches]), key=len)
        tokens = self._weights["embed.W_E"][ids]
        if architecture.options.get("post_embedding_ln"):
            tokens = as_array(model.model.embed(model.on_device(ids[None]))[0])
        places = self._weights.get("pos_embed.W_pos", tokens[:0])[: len(positions)]
        self.sources = self.queries = Sources(
            parts=as_table(["token"] * len(tokens) + ["position"] * len(places)),
            names=as_table([*adapter.token_labels(ids), *positions[: len(places)].tolist()]),
            is_item=np.concatenate([np.isin(ids, adapter.token_ids), positions[: len(places)] >= 0]),
        )
        if adapter.last_only:
            self.queries = Sources(*(field[self.sources.items("token")] for field in self.sources))
        self._norms = Norms(model, batches if has_norms else [], ids, len(places))
        self._is_token = self.sources.parts == "token"
        self._stream = np.vstack([tokens, places])
        self._beside_stream = np.zeros_like(self._stream)  # a shortformer's positions reach only queries and keys
        if architecture.options.get("positional_embedding_type") == "shortformer":
            self._beside_stream[~self._is_token], self._stream[~self._is_token] = places, 0

    def qk(self, layer: int, head: int) -> Float[np.ndarray, "query source"]:
        is_last_only = self._adapter.last_only
        queries = self._projected(layer, head, "Q", last_only=is_last_only)
        if is_last_only:
            queries = queries[self.sources.items("token")] + queries[self.sources.items("position")][-1:].sum(axis=0)
        return queries @ self._projected(layer, head, "K").T / attention_scale(self._architecture, layer)

    def ov(self, layer: int, head: int) -> Float[np.ndarray, "source output"]:
        normed = self._norms.of_embeddings(f"blocks.{layer}.ln1", self._stream)
        written = normed @ self._of_head(layer, head, "W_V") @ self._of_head(layer, head, "W_O")
        return self._as_logits(self._norms.at_outputs(f"blocks.{layer}.ln1_post", written))

    def direct(self) -> tuple[dict[str, np.ndarray], Matrix]:
        """The labels and the rows of the direct path: each token, each position that is an output, and the biases."""
        first_output = self._adapter.layout(self._adapter.min_length).output_positions.start
        kept = np.delete(np.arange(len(self._stream)), np.flatnonzero(~self._is_token)[:first_output])
        bias = sum(map(self._attention_bias, range(self._architecture.n_layers)))
        rows = self._as_logits(np.vstack([self._stream[kept], bias]))
        output_bias = self._weights["unembed.b_U"] + self._shift("ln_final") @ self._weights["unembed.W_U"]
        rows[-1] += output_bias[list(self._adapter.columns)]
        parts, names, _ = self.sources
        return {"part": as_table([*parts[kept], "bias"]), "source": as_table([*names[kept], "bias"])}, rows

    def _projected(self, layer: int, head: int, letter: str, last_only: bool = False) -> np.ndarray:
        """A head's queries (`"Q"`) or keys (`"K"`). Biases go into the tokens' rows, since each sum has one token."""
        block, matrix = f"blocks.{layer}.", self._of_head(layer, head, f"W_{letter}")
        rows = (self._norms.of_embeddings(block + "ln1", self._stream, last_only) + self._beside_stream) @ matrix
        # What all keys share shifts a whole row of scores, unless a norm follows.
        if letter == "Q" or self._architecture.options.get("use_qk_norm"):
            rows[self._is_token] += self._shift(block + "ln1") @ matrix + self._of_head(layer, head, f"b_{letter}")
        own = self._shared_head(layer, head, f"W_{letter}")
        return self._norms.of_embeddings(f"{block}attn.{letter.lower()}_norm", rows, last_only, own)

    def _attention_bias(self, layer: int) -> Float[np.ndarray, " d_model"]:
        """What a layer's attention writes whatever it reads: a row sums to 1, so what all values share gets through."""
        bias, shift = self._weights[f"blocks.{layer}.attn.b_O"], self._shift(f"blocks.{layer}.ln1")
        for head in range(self._architecture.n_heads):
            shared = self._of_head(layer, head, "b_V") + shift @ self._of_head(layer, head, "W_V")
            bias = bias + shared @ self._of_head(layer, head, "W_O")
        return self._norms.at_outputs(f"blocks.{layer}.ln1_post", bias) + self._shift(f"blocks.{layer}.ln1_post")

    def _of_head(self, layer: int, head: int, name: str) -> np.ndarray:
        return self._weights[f"blocks.{layer}.attn.{name}"][self._shared_head(layer, head, name)]

    def _shared_head(self, layer: int, head: int, name: str) -> int:
        """A head's index in a parameter. Grouped-query models share keys and values among heads."""
        return head * len(self._weights[f"blocks.{layer}.attn.{name}"]) // self._architecture.n_heads

    def _shift(self, norm: str) -> Float[np.ndarray, " d_model"]:
        return self._weights.get(f"{norm}.b", np.zeros(self._architecture.d_model))

    def _as_logits(self, written: np.ndarray) -> np.ndarray:
        """What vectors in the final residual stream add to the output."""
        unembedding = self._weights["unembed.W_U"][:, list(self._adapter.columns)]
        return self._norms.at_outputs("ln_final", written) @ unembedding


def _centred_ov(ov: Matrix) -> Matrix:
    """OV without what all sources share, which is a bias, and what all outputs share, which softmax ignores."""
    ov = ov - ov.mean(axis=0)
    return ov - ov.mean(axis=1, keepdims=True) if ov.shape[1] > 1 else ov


def _summary(model: AdaptedModel, queries: Sources, sources: Sources, qk: Matrix, ov: Matrix) -> dict[str, float]:
    summary = dict.fromkeys([f"{table}_{part}_rank" for table in ("qk", "ov") for part in _PARTS], 0.0)
    summary |= dict.fromkeys(["adjacent_cosine", "gap_cosine"], math.nan)
    for part in (part for part in _PARTS if sources.items(part).any()):
        scores, effects = qk[queries.is_item][:, sources.items(part)], _centred_ov(ov[sources.items(part)])
        scores = scores - scores.mean(axis=1, keepdims=True)
        summary[f"qk_{part}_rank"] = effective_rank(scores, noise=1e-9 * np.abs(qk).max())
        summary[f"ov_{part}_rank"] = effective_rank(effects, noise=1e-9 * np.abs(ov).max())
        swaps = getattr(getattr(model, "task", None), "swaps", None)
        if part == "position" and swaps is not None and summary["ov_position_rank"]:
            positions = np.eye(len(effects))
            operator = _centred_ov(positions[:, swaps[:, 0]] - positions[:, swaps[:, 1]])
            cosine = np.vdot(effects, operator) / np.linalg.norm(effects) / np.linalg.norm(operator)
            summary["gap_cosine"] = float(cosine)
    is_adjacent = isinstance(model, Agent) and getattr(model.task, "moves", None) == "adjacent"
    summary["adjacent_cosine"] = summary["gap_cosine"] if is_adjacent else math.nan
    return summary
