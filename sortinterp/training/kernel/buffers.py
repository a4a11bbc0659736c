"""The kernel's memory: named groups of arrays, allocated once for an agent.

Sizes are padded with zeros to whole vectors. A padded weight has no gradient, so it stays zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Integer

from sortinterp.models.architecture import Architecture
from sortinterp.models.network import Weights
from sortinterp.training.kernel.simd import LANES


BLOCK = 64  # samples that go through forward, loss and backward together, and so stay in the first-level cache

# The rows of a block's outputs, and the lanes of a cell: two softmax denominators, the value, and the logits.
ACTOR_TOTAL, CRITIC_TOTAL, VALUE, LOGITS = range(4)

# The columns of `Rollout.facts`.
ACTION, LOG_PROBABILITY, OLD_VALUE, ADVANTAGE, TARGET, REWARD, GOES_ON, WEIGHT = range(8)


def padded(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def zeros(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    spare = np.zeros(size + 16, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


class Parameters(NamedTuple):
    """One network's weights, or anything of their shape, as views into one flat array."""

    sources: Float[np.ndarray, "source d_model"]  # W_E, then W_pos, then b_O
    w_q: Float[np.ndarray, "head d_model d_head"]
    w_k: Float[np.ndarray, "head d_model d_head"]
    w_v: Float[np.ndarray, "head d_model d_head"]
    w_o: Float[np.ndarray, "head d_head d_model"]
    w_u: Float[np.ndarray, "output d_model"]  # transposed
    b_q: Float[np.ndarray, "head d_head"]
    b_v: Float[np.ndarray, "head d_head"]
    b_u: Float[np.ndarray, " output"]

    @staticmethod
    def shapes(shape: Architecture) -> list[tuple[int, ...]]:
        heads, width, d_head = shape.n_heads, padded(shape.d_model), padded(shape.d_head)
        into, out_of, bias = (heads, width, d_head), (heads, d_head, width), (heads, d_head)
        sources, outputs = padded(2 * shape.n_ctx + 1), shape.d_vocab_out
        return [(sources, width), into, into, into, out_of, (outputs, width), bias, bias, (padded(outputs),)]

    @classmethod
    def size(cls, shape: Architecture) -> int:
        return sum(padded(math.prod(each), 16) for each in cls.shapes(shape))

    @classmethod
    def inside(cls, flat: Float[np.ndarray, " size"], shape: Architecture) -> Parameters:
        views, start = [], 0
        for each in cls.shapes(shape):
            views.append(flat[start : start + math.prod(each)].reshape(each))
            start += padded(math.prod(each), 16)
        return cls(*views)

    def named(self, shape: Architecture) -> Weights:
        """Unpadded views under TransformerLens's names. b_K is left out: softmax ignores it, so it never moves."""
        length, width, d_head = shape.n_ctx, shape.d_model, shape.d_head
        return {
            "embed.W_E": self.sources[:length, :width],
            "pos_embed.W_pos": self.sources[length : 2 * length, :width],
            "blocks.0.attn.W_Q": self.w_q[:, :width, :d_head],
            "blocks.0.attn.W_K": self.w_k[:, :width, :d_head],
            "blocks.0.attn.W_V": self.w_v[:, :width, :d_head],
            "blocks.0.attn.W_O": self.w_o[:, :d_head, :width],
            "blocks.0.attn.b_Q": self.b_q[:, :d_head],
            "blocks.0.attn.b_V": self.b_v[:, :d_head],
            "blocks.0.attn.b_O": self.sources[2 * length, :width],
            "unembed.W_U": self.w_u[:, :width].T,
            "unembed.b_U": self.b_u[: shape.d_vocab_out],
        }


class Tables(NamedTuple):
    """A folded network: three views of the rows of `Folding.table`."""

    qk: Float[np.ndarray, "head length source"]
    ov: Float[np.ndarray, "head output source"]
    direct: Float[np.ndarray, "output source"]


class Folding(NamedTuple):
    """The steps from a network's weights to its tables, or the gradient with respect to each."""

    last: Float[np.ndarray, "length d_model"]  # the last position's embedding, for each token
    queries: Float[np.ndarray, "head length d_head"]
    readout: Float[np.ndarray, "head output d_head"]  # (W_O W_U).T
    readers: Float[np.ndarray, "row d_model"]  # for each row of the table, the direction in which it reads a source
    table: Float[np.ndarray, "row source"]

    @classmethod
    def allocate(cls, shape: Architecture) -> Folding:
        length, heads, outputs = shape.n_ctx, shape.n_heads, shape.d_vocab_out
        width, d_head, rows = padded(shape.d_model), padded(shape.d_head), heads * (length + outputs) + outputs
        steps = zeros(length, width), zeros(heads, length, d_head), zeros(heads, outputs, d_head)
        return cls(*steps, zeros(rows, width), zeros(rows, padded(2 * length + 1)))

    def tables(self) -> Tables:
        (heads, length, _), outputs = self.queries.shape, self.readout.shape[1]
        qk, ov, direct = np.split(self.table, [heads * length, heads * (length + outputs)])
        return Tables(qk.reshape(heads, length, -1), ov.reshape(heads, outputs, -1), direct)


class Net(NamedTuple):
    """The actor or the critic."""

    weights: Parameters
    gradient: Parameters
    folding: Folding
    slopes: Folding
    tables: Tables
    table_slopes: Tables
    scale: np.float32  # 1 / sqrt(d_head)


class Block(NamedTuple):
    """Room for a block of samples, which lie along the last axis."""

    outputs: Float[np.ndarray, "lane sample"]
    slopes: Float[np.ndarray, "lane sample"]
    patterns: Float[np.ndarray, "net head source sample"]  # attention to each token, then to each position
    pattern_slopes: Float[np.ndarray, "source sample"]

    @classmethod
    def allocate(cls, shape: Architecture, samples: int) -> Block:
        lanes, sources = padded(LOGITS + shape.d_vocab_out), padded(2 * shape.n_ctx + 1)
        patterns = zeros(2, shape.n_heads, sources, samples)
        return cls(zeros(lanes, samples), zeros(lanes, samples), patterns, zeros(sources, samples))


class Cells(NamedTuple):
    """The tabulated form of both networks; see `tabulated.py`. It is empty where that form is not used."""

    terms: Float[np.ndarray, "vector cell lane"]
    term_slopes: Float[np.ndarray, "vector cell lane"]
    factors: Float[np.ndarray, "net length source"]  # exp of the QK tables
    outputs: Float[np.ndarray, "source_or_last lane"]  # the OV tables, then the direct tables
    output_slopes: Float[np.ndarray, "source_or_last lane"]
    score_slopes: Float[np.ndarray, "source lane"]

    @classmethod
    def allocate(cls, length: int) -> Cells:
        lanes, sources = padded(LOGITS + length - 1), padded(2 * length + 1)
        terms, outputs = (lanes // LANES, length**3, LANES), (3 * length, lanes)
        factors = zeros(2, length, sources)
        return cls(zeros(*terms), zeros(*terms), factors, zeros(*outputs), zeros(*outputs), zeros(sources, LANES))


class Rollout(NamedTuple):
    """An update's samples, step by step. One more step holds the states that the environments are now in."""

    tokens: Integer[np.ndarray, "sample length"]
    cells: Integer[np.ndarray, "sample length"]  # where each position's token is in `Cells.terms`
    facts: Float[np.ndarray, "sample fact"]
    order: Integer[np.ndarray, " sample"]  # the samples in the order of this epoch's minibatches
    minibatch: Float[np.ndarray, "fact sample"]


class Environments(NamedTuple):
    """What each environment holds besides its tokens."""

    steps: Int[np.ndarray, " env"]
    returns: Float[np.ndarray, " env"]
    misplaced: Int[np.ndarray, " env"]  # tokens that are not where they belong: none, once sorted
    rows: Integer[np.ndarray, " env"]  # the samples of the current step


class Adam(NamedTuple):
    """The actor's and the critic's parameters end to end, and the optimiser's state."""

    weights: Float[np.ndarray, " size"]
    gradient: Float[np.ndarray, " size"]
    first_moments: Float[np.ndarray, " size"]
    second_moments: Float[np.ndarray, " size"]


class Settings(NamedTuple):
    """`PPOSettings` as the kernel reads them, and the keys of the run's random streams."""

    num_envs: int
    num_steps: int
    update_epochs: int
    num_minibatches: int
    max_episode_steps: int
    gamma: np.float32
    gae_lambda: np.float32
    clip_coef: np.float32
    ent_coef: np.float32
    vf_coef: np.float32
    max_grad_norm: np.float32
    shaping: np.float32
    action_key: np.uint64
    reset_key: np.uint64
    minibatch_key: np.uint64
