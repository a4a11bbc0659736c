"""The kernel's memory: every array that it reads or writes, allocated once for an agent.

    Workspace
      adam              the weights and Adam's two moments: three flat arrays, the actor's part and then the critic's
      actor, critic     a `Network` each: views of its part of the weights, its folded tables, and their gradients
      cells             both networks' tables multiplied out, for `tabulated.py`
      acting, learning  a `Block` each: the outputs of one step's samples, or of `BLOCK` samples of a minibatch
      rollout           an update's samples: row `step * num_envs + env` has its tokens and a record of eight floats
      task              the table of moves, how to find a distance, and the chances of noise
      envs, settings    the episodes in progress, and the run's numbers

Arrays are C-ordered, and floats are float32. A *source* is a token or a position: the tokens come first, then the
positions, then b_O. Widths, sources and samples are padded with zeros to whole vectors. A padded weight has no
gradient, so it stays zero, and a padded sample has the weight 0 in the loss.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int16, UInt8, UInt32

from sortinterp.models.architecture import Architecture
from sortinterp.models.network import Weights
from sortinterp.training.ppo.kernel.simd import LANES

BLOCK = 64  # samples that go through forward, loss and backward together, and so stay in the first-level cache

# The rows of a block's outputs, and the lanes of a cell: two softmax denominators, the value, and the logits.
ACTOR_TOTAL, CRITIC_TOTAL, VALUE, LOGITS = range(4)

Q, K, V = range(3)

DISTANCE_RULES = ("inversions", "cycles", "table")

# The columns of `Rollout.records`. In a rollout from Python, TARGET is at first 1 where a sample must bootstrap.
ACTION, LOG_PROBABILITY, OLD_VALUE, ADVANTAGE, TARGET, REWARD, GOES_ON, WEIGHT = range(8)


def padded(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def source_count(shape: Architecture) -> int:
    """The tokens, the positions and b_O, padded."""
    return padded(shape.d_vocab + shape.n_ctx + 1)


def zeros(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)


class Parameters(NamedTuple):
    """One network's weights, or anything of their shape, as views into one flat array.

    The thin parameters come first, and then the heads' matrices, which are nearly all of a wide model.
    """

    sources: Float[np.ndarray, "source d_model"]  # W_E, then W_pos, then b_O
    w_u: Float[np.ndarray, "output d_model"]  # transposed
    b_q: Float[np.ndarray, "head d_head"]
    b_v: Float[np.ndarray, "head d_head"]
    b_u: Float[np.ndarray, " output"]
    w_qkv: Float[np.ndarray, "head 3 d_model d_head"]
    w_o: Float[np.ndarray, "head d_head d_model"]

    @staticmethod
    def shapes(shape: Architecture) -> list[tuple[int, ...]]:
        heads, width, d_head, outputs = shape.n_heads, padded(shape.d_model), padded(shape.d_head), shape.d_vocab_out
        thin = [(source_count(shape), width), (outputs, width), (heads, d_head), (heads, d_head), (outputs,)]
        return [*thin, (heads, 3, width, d_head), (heads, d_head, width)]

    @classmethod
    def starts(cls, shape: Architecture) -> list[int]:
        """Where each field starts in the flat array, and then where the last one ends."""
        return [0, *itertools.accumulate(padded(math.prod(each), 2 * LANES) for each in cls.shapes(shape))]

    @classmethod
    def inside(cls, flat: Float[np.ndarray, " size"], shape: Architecture) -> Parameters:
        fields = zip(cls.starts(shape), cls.shapes(shape), strict=False)
        return cls(*(flat[start : start + math.prod(each)].reshape(each) for start, each in fields))

    def named(self, shape: Architecture) -> Weights:
        """Unpadded views under TransformerLens's names. b_K is left out: softmax ignores it, so it never moves."""
        tokens, b_o, width, d_head = shape.d_vocab, shape.d_vocab + shape.n_ctx, shape.d_model, shape.d_head
        return {
            "embed.W_E": self.sources[:tokens, :width],
            "pos_embed.W_pos": self.sources[tokens:b_o, :width],
            "blocks.0.attn.W_Q": self.w_qkv[:, Q, :width, :d_head],
            "blocks.0.attn.W_K": self.w_qkv[:, K, :width, :d_head],
            "blocks.0.attn.W_V": self.w_qkv[:, V, :width, :d_head],
            "blocks.0.attn.W_O": self.w_o[:, :d_head, :width],
            "blocks.0.attn.b_Q": self.b_q[:, :d_head],
            "blocks.0.attn.b_V": self.b_v[:, :d_head],
            "blocks.0.attn.b_O": self.sources[b_o, :width],
            "unembed.W_U": self.w_u[:, :width].T,
            "unembed.b_U": self.b_u[: shape.d_vocab_out],
        }


class Tables(NamedTuple):
    """A folded network: three views of the rows of `Folding.table`."""

    qk: Float[np.ndarray, "head token source"]
    ov: Float[np.ndarray, "head output source"]
    direct: Float[np.ndarray, "output source"]


class Folding(NamedTuple):
    """The steps from a network's weights to its tables, or the gradient with respect to each."""

    last: Float[np.ndarray, "token d_model"]  # the last position's embedding, for each token
    queries: Float[np.ndarray, "head token d_head"]
    readout: Float[np.ndarray, "head output d_head"]  # (W_O W_U).T
    readers: Float[np.ndarray, "row d_model"]  # for each row of the table, the direction in which it reads a source
    table: Float[np.ndarray, "row source"]

    @classmethod
    def allocate(cls, shape: Architecture) -> Folding:
        tokens, heads, outputs = shape.d_vocab, shape.n_heads, shape.d_vocab_out
        width, d_head, rows = padded(shape.d_model), padded(shape.d_head), heads * (tokens + outputs) + outputs
        queries, readout = zeros(heads, tokens, d_head), zeros(heads, outputs, d_head)
        return cls(zeros(tokens, width), queries, readout, zeros(rows, width), zeros(rows, source_count(shape)))

    def tables(self) -> Tables:
        (heads, tokens, _), outputs = self.queries.shape, self.readout.shape[1]
        qk, ov, direct = np.split(self.table, [heads * tokens, heads * (tokens + outputs)])
        return Tables(qk.reshape(heads, tokens, -1), ov.reshape(heads, outputs, -1), direct)


class Network(NamedTuple):
    """The actor or the critic."""

    weights: Parameters
    gradient: Parameters
    formed_gradient: Float[np.ndarray, " size"]  # the part of it that is written out, flat; see `adam.py`
    grams: Float[np.ndarray, "2 rank rank"]  # empty where that is all of it
    folding: Folding
    grads: Folding
    tables: Tables
    table_grads: Tables
    length: int
    scale: np.float32  # 1 / sqrt(d_head)
    start: int  # of its weights in `Adam.weights`


class Block(NamedTuple):
    """Room for a block of samples, which lie along the last axis."""

    outputs: Float[np.ndarray, "lane sample"]
    grads: Float[np.ndarray, "lane sample"]
    patterns: Float[np.ndarray, "net head source sample"]  # attention to each token, then to each position
    pattern_grads: Float[np.ndarray, "source sample"]

    @classmethod
    def allocate(cls, shape: Architecture, samples: int) -> Block:
        lanes, sources = padded(LOGITS + shape.d_vocab_out), source_count(shape)
        patterns = zeros(2, shape.n_heads, sources, samples)
        return cls(zeros(lanes, samples), zeros(lanes, samples), patterns, zeros(sources, samples))


class Cells(NamedTuple):
    """The tabulated form of both networks; see `tabulated.py`. It is empty where that form is not used."""

    terms: Float[np.ndarray, "vector cell*lane"]
    term_grads: Float[np.ndarray, "vector cell*lane"]
    factors: Float[np.ndarray, "net token source"]  # exp of the QK tables
    outputs: Float[np.ndarray, "source_or_last lane"]  # the OV tables, then the direct tables
    output_grads: Float[np.ndarray, "source_or_last lane"]
    score_grads: Float[np.ndarray, "source lane"]
    length: int
    actions: int
    sees_permutations: bool

    @classmethod
    def allocate(cls, shape: Architecture, sees_permutations: bool, is_used: bool) -> Cells:
        tokens, length, lanes = shape.d_vocab * is_used, shape.n_ctx, padded(LOGITS + shape.d_vocab_out)
        terms, outputs = (lanes // LANES, tokens * length * tokens * LANES), (2 * tokens + length, lanes)
        factors, score_grads = zeros(2, tokens, source_count(shape)), zeros(source_count(shape), LANES)
        arrays = zeros(*terms), zeros(*terms), factors, zeros(*outputs), zeros(*outputs), score_grads
        return cls(*arrays, length, shape.d_vocab_out, sees_permutations)


class Rollout(NamedTuple):
    """An update's samples, step by step. One more step holds the states that the environments are now in.

    A rollout that was played in Python has no states. After its samples come the tokens that each of them led to.
    """

    states: UInt8[np.ndarray, "sample length"]
    tokens: UInt8[np.ndarray, "sample length"]  # what the networks see: the same array, unless the task is noisy
    cells: UInt32[np.ndarray, "sample length"]  # where each position's token is in `Cells.terms`
    records: Float[np.ndarray, "sample field"]
    order: UInt32[np.ndarray, " sample"]  # the samples in the order of this epoch's minibatches
    minibatch: Float[np.ndarray, "field sample"]


class Task(NamedTuple):
    """A `SwapTask` as the kernel reads it. It has no moves where the environment is stepped in Python."""

    table: UInt8[np.ndarray, "action position"]
    spans: UInt8[np.ndarray, "action 2"]  # a move changes nothing outside positions [start, stop)
    distance_rule: int  # an index into `DISTANCE_RULES`
    distances: Int16[np.ndarray, " permutation"]  # empty unless the rule is "table" and the reward is shaped
    is_noisy: bool
    noise: np.uint64  # the two chances, as `streams.threshold` gives them
    hidden: np.uint64


class Environments(NamedTuple):
    """What each environment holds besides its state."""

    steps: Int[np.ndarray, " env"]
    returns: Float[np.ndarray, " env"]
    misplaced: Int[np.ndarray, " env"]  # tokens that are not where they belong: none, once sorted
    rows: UInt32[np.ndarray, " env"]  # the samples of the current step


class Adam(NamedTuple):
    """The actor's and the critic's parameters end to end, and the optimiser's state."""

    weights: Float[np.ndarray, " size"]
    first_moments: Float[np.ndarray, " size"]
    second_moments: Float[np.ndarray, " size"]


class Settings(NamedTuple):
    """`PPOSettings` as the kernel reads them, and the keys of the run's random streams."""

    n_actions: int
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
    observation_key: np.uint64


class Workspace(NamedTuple):
    """Everything that the kernel reads and writes."""

    actor: Network
    critic: Network
    cells: Cells
    rollout: Rollout
    task: Task
    envs: Environments
    acting: Block
    learning: Block
    adam: Adam
    panel: Float[np.ndarray, " size"]  # part of a matrix's gradient; the next two are views of it
    panel_by_d_head: Float[np.ndarray, "row d_head"]
    panel_by_d_model: Float[np.ndarray, "row d_model"]
    settings: Settings


def panels(shape: Architecture) -> list[np.ndarray]:
    """The three panels of a `Workspace`: about 6 kB each, in a multiple of the six rows that a product prefers."""
    shapes = [(6 * max(1, 256 // padded(width)), padded(width)) for width in (shape.d_head, shape.d_model)]
    flat = zeros(max(map(math.prod, shapes)))
    return [flat, *(flat[: math.prod(each)].reshape(each) for each in shapes)]
