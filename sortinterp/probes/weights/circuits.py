"""Circuits from the weights: each head's QK and OV tables, split into token and position parts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.models.architecture import Architecture
from sortinterp.models.network import Weights
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import head_labels, probed
from sortinterp.probes.tables import BOS, check_table_size, labels, output_labels, tidy

if TYPE_CHECKING:
    import pandas as pd

Matrix = Float[np.ndarray, "rows columns"]
_PARTS = ("token", "position")


@dataclass(frozen=True, eq=False, repr=False)
class Circuits:
    """What each head does with the embeddings. A `part` is `token` or `position`, and a `source` is one of those.

    Attributes:
        qk: `layer`, `head`, `query_part`, `query`, `part`, `source` and `score`. An attention score is the sum of the
            entries for its query's and its source's token and position, up to a constant for each query. The query's
            bias is in its token part. So, for an agent, is the last position, and it has no other query part.
        ov: `layer`, `head`, `part`, `source`, `output` and `logit`: what attending wholly to a source adds to a logit.
        summary: For each head, the effective rank of each part of each table, and `adjacent_cosine`: for an agent,
            the cosine between the position part of OV and the operator that takes p to p[a] - p[a+1].
    """

    qk: pd.DataFrame
    ov: pd.DataFrame
    summary: pd.DataFrame

    def matrix(
        self, circuit: str, part: str = "token", *, layer: int = 0, head: int = 0, query_part: str = "token"
    ) -> pd.DataFrame:
        """One part of one head's `"qk"` table (query by source) or `"ov"` table (source by output)."""
        import pandas as pd

        is_qk = checks.one_of("circuit", circuit, ["qk", "ov"]) == "qk"
        table = self.qk if is_qk else self.ov
        wanted = {"layer": layer, "head": head, "part": part} | ({"query_part": query_part} if is_qk else {})
        for column, value in wanted.items():
            table = table[table[column] == checks.one_of(column, value, table[column].unique().tolist())]
        rows, columns, values = ("query", "source", "score") if is_qk else ("source", "output", "logit")
        index, header = (pd.Index(table[name].unique().tolist(), name=name) for name in (rows, columns))
        return pd.DataFrame(table[values].to_numpy().reshape(len(index), len(header)), index, header)

    def __repr__(self) -> str:
        return f"Circuits (see .qk, .ov and .matrix)\n{self.summary.round(3).to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<p>Circuits (see .qk, .ov and .matrix)</p>{self.summary.round(3).to_html(index=False)}"


class Sources(NamedTuple):
    """Embeddings, a row for each token and each position."""

    vectors: Matrix
    parts: np.ndarray
    names: np.ndarray
    is_item: np.ndarray

    def items(self, part: str) -> np.ndarray:
        """Which rows are of `part`, and not BOS."""
        return (self.parts == part) & self.is_item


def circuits(model: Any) -> Circuits:
    """Each head's QK and OV tables, from the weights alone; hooks play no part.

    The tables follow the direct path from the embeddings through one head to the logits. That is the whole model if it
    has one attention-only layer. In a later layer they leave out what earlier layers wrote, and under a norm they hold
    up to its scale, which depends on the input. Positions that are not learned embeddings have no part in them.

    Example:
        >>> found = si.circuits(si.reference_agent(length=3))
        >>> found.matrix("ov", "position").to_numpy().tolist()
        [[9.0, 0.0], [-9.0, 9.0], [0.0, -9.0]]
        >>> found.summary.adjacent_cosine.round(6).tolist()
        [1.0]
    """
    import pandas as pd

    subject = probed(model)
    weights = {name.replace("._", "."): array.astype(float) for name, array in subject.network.weights().items()}
    heads, sources = head_labels(subject), _sources(subject, weights)
    queries = _queries(subject, sources)
    shape = (len(heads), len(sources.names), len(queries.names) + len(subject.adapter.columns))
    check_table_size(shape, 7, "Circuit tables are for models with a small vocabulary and context.")
    tables = [_layer_tables(subject, weights, layer, queries, sources) for layer in range(heads[-1][0] + 1)]
    qk, ov = (np.concatenate(each) for each in zip(*tables, strict=True))
    head_axis = dict(zip(("layer", "head"), np.array(heads).T, strict=True))
    source_axis = {"part": sources.parts, "source": sources.names}
    summaries = [_summary(subject, queries, sources, *each) for each in zip(qk, ov, strict=True)]
    return Circuits(
        qk=tidy([head_axis, {"query_part": queries.parts, "query": queries.names}, source_axis], score=qk),
        ov=tidy([head_axis, source_axis, {"output": output_labels(subject.adapter)}], logit=ov),
        summary=pd.DataFrame(head_axis).join(pd.DataFrame(summaries)),
    )


def effective_rank(matrix: Matrix, noise: float = 0.0) -> float:
    """The exponential of the entropy of the normalised singular values above `noise`; 0 if there are none."""
    singular = np.linalg.svd(matrix, compute_uv=False)
    shares = singular[singular > noise] / singular[singular > noise].sum()
    return math.exp(-(shares * np.log(shares)).sum()) if len(shares) else 0.0


def _sources(model: AdaptedModel, weights: Weights) -> Sources:
    adapter = model.adapter
    tokens = weights["embed.W_E"][[*adapter.prefix, *adapter.token_ids]]
    places = weights.get("pos_embed.W_pos", tokens[:0])[: len(adapter.prefix) + adapter.max_length]
    positions = adapter.positions(len(places))
    return Sources(
        vectors=np.vstack([tokens, places]),
        parts=labels(["token"] * len(tokens) + ["position"] * len(places)),
        names=labels([*[BOS] * len(adapter.prefix), *adapter.vocab, *positions.tolist()]),
        is_item=np.concatenate([adapter.positions(len(tokens)), positions]) >= 0,
    )


def _queries(model: AdaptedModel, sources: Sources) -> Sources:
    """Every source; or, where only the last position is an output, each token at that position."""
    if not model.adapter.last_only:
        return sources
    tokens = Sources(*(field[sources.items("token")] for field in sources))
    return tokens._replace(vectors=tokens.vectors + sources.vectors[sources.items("position")][-1:].sum(axis=0))


def _layer_tables(
    model: AdaptedModel, weights: Weights, layer: int, queries: Sources, sources: Sources
) -> tuple[Float[np.ndarray, "head query source"], Float[np.ndarray, "head source output"]]:
    architecture, block = model.network.architecture, f"blocks.{layer}."
    options, norm = architecture.options, architecture.normalization_type or ""

    def normed(vectors: np.ndarray, name: str, centred: bool = norm.startswith("LN")) -> np.ndarray:
        return (vectors - centred * vectors.mean(axis=-1, keepdims=True)) * weights.get(name + ".w", 1)

    def by_head(name: str) -> np.ndarray:  # grouped-query models share keys and values among heads
        shared = weights[f"{block}attn.{name}"]
        return shared.repeat(architecture.n_heads // len(shared), axis=0)

    is_token = (queries.parts == "token")[:, None]
    query_input = normed(queries.vectors, block + "ln1") + is_token * weights.get(block + "ln1.b", 0)
    query = query_input @ by_head("W_Q") + is_token * by_head("b_Q")[:, None]
    source_input = normed(sources.vectors, block + "ln1")
    qk = query @ (source_input @ by_head("W_K")).transpose(0, 2, 1) / _score_scale(architecture, layer)
    if options.get("positional_embedding_type") == "shortformer":  # positions reach only queries and keys
        source_input = source_input * (sources.parts == "token")[:, None]
    written = source_input @ by_head("W_V") @ by_head("W_O")
    written = normed(written, "ln_final", norm.startswith("LN") and not options.get("final_rms"))
    return qk, written @ weights["unembed.W_U"][:, list(model.adapter.columns)]


def _score_scale(architecture: Architecture, layer: int) -> float:
    options = architecture.options
    scale = options.get("attn_scale", math.sqrt(architecture.d_head)) if options.get("use_attn_scale", True) else 1
    return scale * (layer + 1 if options.get("scale_attn_by_inverse_layer_idx") else 1)


def _centred_ov(ov: Matrix) -> Matrix:
    """OV without what all sources share, which is a bias, and what all outputs share, which softmax ignores."""
    ov = ov - ov.mean(axis=0)
    return ov - ov.mean(axis=1, keepdims=True) if ov.shape[1] > 1 else ov


def _summary(model: AdaptedModel, queries: Sources, sources: Sources, qk: Matrix, ov: Matrix) -> dict[str, float]:
    summary = dict.fromkeys([f"{table}_{part}_rank" for table in ("qk", "ov") for part in _PARTS], 0.0)
    summary["adjacent_cosine"] = math.nan
    for part in (part for part in _PARTS if sources.items(part).any()):
        scores, effects = qk[queries.is_item][:, sources.items(part)], _centred_ov(ov[sources.items(part)])
        scores = scores - scores.mean(axis=1, keepdims=True)
        summary[f"qk_{part}_rank"] = effective_rank(scores, noise=1e-9 * np.abs(qk).max())
        summary[f"ov_{part}_rank"] = effective_rank(effects, noise=1e-9 * np.abs(ov).max())
        if part == "position" and isinstance(model, Agent) and summary["ov_position_rank"]:
            operator = _centred_ov(-np.diff(np.eye(model.length), axis=1))
            cosine = np.vdot(effects, operator) / np.linalg.norm(effects) / np.linalg.norm(operator)
            summary["adjacent_cosine"] = float(cosine)
    return summary
