"""The book-keeping of one PPO run: its schedule, history and snapshots, and the agent that it ends in."""

from __future__ import annotations

import dataclasses
import warnings

import numpy as np
from jaxtyping import Float

from sortinterp.models.agent import Agent
from sortinterp.models.configs import critic_architecture
from sortinterp.models.network import Network
from sortinterp.models.trained import Training
from sortinterp.training.ppo.engines import MEASURES, Checkpoint
from sortinterp.training.ppo.runs import AgentRun, TrainingDiverged


class Record:
    """Follows one run, which starts afresh or goes on from the agent `start`."""

    def __init__(self, run: AgentRun, start: Agent | None = None) -> None:
        self.run = run
        # Steps, history and snapshots carry over only from PPO. Any other agent gives just its weights.
        resumes = start is not None and start.training.methods[-1:] == ("ppo",)
        self._earlier = start.training if start is not None and resumes else Training()
        self._methods = (() if start is None else start.training.methods) + (() if resumes else ("ppo",))
        self._start = start and Agent(start.network, training=self._earlier, critic=start.critic_network)
        self._kept = dict(start.snapshots) if start is not None and resumes else {}
        self.step = self._earlier.steps
        self.final_step = self._rounded(run.steps)
        self._rows: list[np.ndarray] = []
        self._taken: dict[int, Agent] = {}
        self._last: Checkpoint | None = None
        self._diverged_at: int | None = None
        self._check_can_go_on()

    def _rounded(self, step: int) -> int:
        """The end of the first update that reaches `step`."""
        first, settings = self._earlier.steps, self.run.settings
        return first + settings.updates(step - first) * settings.batch_size

    def _check_can_go_on(self) -> None:
        done = self._earlier.steps
        if self.final_step < done:
            raise ValueError(
                f"steps is the total, and this agent has already trained for {done:,}. "
                f"For {self.run.steps:,} more, pass steps={done + self.run.steps}."
            )
        if past := [step for step in self.run.snapshots if self._rounded(step) < done and step not in self._kept]:
            raise ValueError(f"the snapshots {past} lie before step {done:,}, where this agent stands. Leave them out.")
        if done and self.final_step > done and (self.run.settings.anneal_lr or not self._earlier.state):
            reason = "anneal_lr follows the new total" if self._earlier.state else "this agent has no optimiser state"
            warnings.warn(f"the result will differ from one unbroken run, since {reason}.", stacklevel=4)

    @property
    def diverged(self) -> bool:
        return self._diverged_at is not None

    def first_checkpoint(self) -> Checkpoint:
        if self._start is None:
            return Checkpoint.start(self.run.architecture, self.run.settings.num_envs, self.run.seed)
        return Checkpoint.of(self._start, self.run.settings.num_envs, self.run.seed)

    def stops(self) -> list[int]:
        """The steps at which a checkpoint is needed."""
        return sorted(
            {self._rounded(step) for step in self.run.snapshots if step not in self._kept} | {self.final_step}
        )

    def learning_rates(self, most: int, stop: int) -> Float[np.ndarray, " updates"]:
        """The learning rates of the next updates: no more than `most`, and none past the step `stop`."""
        settings = self.run.settings
        starts = np.array(range(self.step, stop, settings.batch_size)[:most])
        return settings.learning_rate * (1 - settings.anneal_lr * starts / self.final_step)

    def add_updates(self, rates: Float[np.ndarray, " updates"], measures: Float[np.ndarray, "updates measure"]) -> None:
        batch = self.run.settings.batch_size
        if not self.diverged and (broken := ~np.isfinite(measures).all(axis=1)).any():
            self._diverged_at = self.step + (int(broken.argmax()) + 1) * batch
        self._rows.append(np.column_stack([measures, rates]).astype(np.float32))
        self.step += len(rates) * batch

    def reach(self, checkpoint: Checkpoint) -> None:
        """Take the snapshots that are due at this checkpoint."""
        self._last = checkpoint
        if not self.diverged and not all(np.isfinite(a).all() for each in checkpoint.weights for a in each.values()):
            self._diverged_at = self.step
        for step in self.run.snapshots:
            if step not in self._kept and self._rounded(step) == self.step:
                self._taken[step] = self._agent(checkpoint, Training(steps=self.step))

    def result(self) -> Agent | TrainingDiverged:
        run = self.run
        if self.diverged or self._last is None:
            return TrainingDiverged(
                f"training diverged by step {self._diverged_at:,}: the weights or gradients are no longer finite. "
                f"Lower learning_rate (it is {run.settings.learning_rate:g})."
            )
        settings = dataclasses.asdict(run.settings)
        training = Training(
            self._methods, self.step, run.seed, settings, run.engine, run.device, self._history(), self._last.state()
        )
        agent = self._agent(self._last, training)
        for step, snapshot in sorted((self._kept | self._taken).items()):
            critic = snapshot.critic_network and snapshot.critic_network.copy()
            agent.snapshots[step] = Agent(
                snapshot.network.copy(), None, training.until(snapshot.training.steps), critic
            )
        return agent

    def _agent(self, checkpoint: Checkpoint, training: Training) -> Agent:
        shape, (actor, critic) = self.run.architecture, checkpoint.weights
        return Agent(Network(shape, actor), training=training, critic=Network(critic_architecture(shape), critic))

    def _history(self) -> dict[str, np.ndarray]:
        rows = np.concatenate([np.empty((0, len(MEASURES) + 1), np.float32), *self._rows])
        columns = dict(zip((*MEASURES, "learning_rate"), rows.T.copy(), strict=True))
        with np.errstate(invalid="ignore"):  # an update in which no episode ended has no mean
            columns |= {name: columns[name] / columns["episodes"] for name in ("episode_return", "episode_length")}
        columns |= {name: columns[name].astype(np.int32) for name in ("episodes", "sorted_episodes")}
        earlier, counts = self._earlier.history, np.arange(1, len(rows) + 1)
        history = {
            "update": max(earlier.get("update", ()), default=0) + counts,
            "step": self._earlier.steps + counts * self.run.settings.batch_size,
            **columns,
        }
        return {name: np.concatenate([earlier.get(name, column[:0]), column]) for name, column in history.items()}
