"""The Python side of the kernel: it lays one agent out in the kernel's buffers, runs it, and reads it back."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from sortinterp.models.configs import critic_architecture
from sortinterp.tasks.swap import SHAPING
from sortinterp.training.ppo.engines import MEASURES, Checkpoint, Episodes, Pair
from sortinterp.training.ppo.kernel import tabulated
from sortinterp.training.ppo.kernel.compiling import pack
from sortinterp.training.ppo.kernel.loop import run_updates
from sortinterp.training.ppo.kernel.memory import (
    BLOCK,
    WEIGHT,
    Adam,
    Block,
    Cells,
    Environments,
    Folding,
    Network,
    Parameters,
    Rollout,
    Settings,
    Workspace,
    padded,
    panels,
    zeros,
)
from sortinterp.training.ppo.kernel.simd import LANES
from sortinterp.training.ppo.runs import AgentRun
from sortinterp.training.ppo.streams import Purpose, stream_key

T = TypeVar("T")


class KernelEngine:
    """Trains one agent on one core, without the GIL."""

    def __init__(self, run: AgentRun, start: Checkpoint) -> None:
        shape = run.architecture
        self._run, self._shapes = run, (shape, critic_architecture(shape))
        self._steps, self._adam_steps = start.steps, start.adam_steps
        self._key_biases = [{"blocks.0.attn.b_K": weights["blocks.0.attn.b_K"]} for weights in start.weights]
        sizes = [Parameters.starts(each)[-1] for each in self._shapes]
        self._starts = 0, sizes[0]
        self.adam = Adam(*(zeros(sum(sizes)) for _ in Adam._fields))
        for field in Adam._fields:
            for views, arrays in zip(self.named(getattr(self.adam, field)), getattr(start, field), strict=True):
                for name, view in views.items():
                    view[...] = arrays[name]
        self.rollout, self.envs = _rollout(run, start.episodes), _environments(start.episodes)
        is_tabulated = shape.n_heads == 1 and shape.n_ctx <= tabulated.MAX_LENGTH
        panel, by_d_head, by_d_model = panels(shape)
        self.workspace = Workspace(
            actor=self._net(0),
            critic=self._net(1),
            cells=Cells.allocate(shape.n_ctx if is_tabulated else 0),
            rollout=self.rollout,
            envs=self.envs,
            acting=Block.allocate(shape, padded(run.settings.num_envs)),
            learning=Block.allocate(shape, BLOCK),
            adam=self.adam,
            panel=panel,
            panel_by_d_head=by_d_head,
            panel_by_d_model=by_d_model,
            grams=zeros(2, shape.n_ctx, padded(shape.n_ctx)),
            settings=_settings(run),
        )
        self._words = pack(self.workspace)
        self._cancelled = np.zeros(1, bool)

    def _parameters(self, flat: Float[np.ndarray, " size"], role: int) -> Parameters:
        return Parameters.inside(flat[self._starts[role] :], self._shapes[role])

    def named(self, flat: Float[np.ndarray, " size"]) -> Pair:
        """Views of one of `self.adam`'s arrays, under TransformerLens's names."""
        actor, critic = (self._parameters(flat, role).named(shape) for role, shape in enumerate(self._shapes))
        return actor, critic

    def _net(self, role: int) -> Network:
        shape = self._shapes[role]
        *_, thin, _, size = Parameters.starts(shape)
        gradient, folding, grads = zeros(size), Folding.allocate(shape), Folding.allocate(shape)
        return Network(
            weights=self._parameters(self.adam.weights, role),
            gradient=Parameters.inside(gradient, shape),
            thin_gradient=gradient[:thin],
            folding=folding,
            grads=grads,
            tables=folding.tables(),
            table_grads=grads.tables(),
            scale=np.float32(shape.d_head**-0.5),
            start=self._starts[role],
        )

    def advance(self, learning_rates: Float[np.ndarray, " updates"]) -> Float[np.ndarray, "1 updates measure"]:
        settings, history = self._run.settings, np.zeros((len(learning_rates), len(MEASURES)))
        position = (self._steps, self._adam_steps, np.array(learning_rates, np.float64))
        try:
            done = _interruptibly(lambda: run_updates(self._words, *position, history, self._cancelled))
        except BaseException:
            self._cancelled[0] = True
            raise
        history[done:] = np.nan
        if not all(np.isfinite(net.folding.table).all() for net in (self.workspace.actor, self.workspace.critic)):
            history[-1] = np.nan
        self._steps += len(history) * settings.batch_size
        self._adam_steps += len(history) * settings.update_epochs * settings.num_minibatches
        return history[None]

    def checkpoints(self) -> list[Checkpoint]:
        def copied(flat: np.ndarray, are_weights: bool = False) -> Pair:
            actor, critic = (
                {name: view.copy() for name, view in views.items()}
                | {name: bias.copy() if are_weights else np.zeros_like(bias) for name, bias in biases.items()}
                for views, biases in zip(self.named(flat), self._key_biases, strict=True)
            )
            return actor, critic

        tokens = self.rollout.tokens[self._run.settings.batch_size :].astype(np.int64)
        episodes = Episodes(tokens, self.envs.steps.copy(), self.envs.returns.copy())
        moments = copied(self.adam.first_moments), copied(self.adam.second_moments)
        return [Checkpoint(copied(self.adam.weights, True), *moments, self._adam_steps, episodes, self._steps)]


def _interruptibly(work: Callable[[], T]) -> T:
    """Compiled code and the compiler do not see Ctrl-C, so the main thread hands them to another and waits."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="sortinterp", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)
    return outcome.result()


def _rollout(run: AgentRun, episodes: Episodes) -> Rollout:
    settings, length = run.settings, run.architecture.n_ctx
    tokens = np.zeros((settings.batch_size + settings.num_envs, length), np.uint8)
    tokens[settings.batch_size :] = episodes.tokens
    minibatch = zeros(LANES, padded(settings.minibatch_size, BLOCK))
    minibatch[WEIGHT, : settings.minibatch_size] = 1 / settings.minibatch_size
    order = np.zeros(settings.batch_size + BLOCK, np.uint32)  # the last block may read past the end, at no weight
    return Rollout(tokens, np.zeros(tokens.shape, np.uint32), zeros(len(tokens), LANES), order, minibatch)


def _environments(episodes: Episodes) -> Environments:
    count = len(episodes.tokens)
    steps, returns = np.zeros(count, np.int64), np.zeros(count, np.float32)
    steps[:], returns[:] = episodes.steps, episodes.returns
    return Environments(steps, returns, np.zeros(count, np.int64), np.zeros(padded(count), np.uint32))


def _settings(run: AgentRun) -> Settings:
    given = {name: value for name, value in vars(run.settings).items() if name in Settings._fields}
    largest = float(np.finfo(np.float32).max)  # a limit too large for float32 is no limit
    limited: dict[str, Any] = {name: min(value, largest) for name, value in given.items()}
    return Settings(
        **limited,
        shaping=np.float32(SHAPING[run.settings.reward]),
        action_key=stream_key(run.seed, Purpose.ACTIONS),
        reset_key=stream_key(run.seed, Purpose.RESETS),
        minibatch_key=stream_key(run.seed, Purpose.MINIBATCHES),
    )
