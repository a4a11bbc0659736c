"""The agent: a transformer that sorts by choosing one adjacent swap at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.models.adapter import Adapter
from sortinterp.models.folding import fold, folding_obstacle, softmax
from sortinterp.models.network import Network, is_hooked_transformer
from sortinterp.models.protocol import AdaptedModel, adapted, stored_network
from sortinterp.models.storage import ModelFile
from sortinterp.models.trained import TrainedModel, Training
from sortinterp.tasks.inputs import as_batch, for_one_or_many, ranks
from sortinterp.tasks.permutations import checked_length, is_sorted, swapped
from sortinterp.tasks.swap import SwapTask

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

Policy = Callable[[Int[np.ndarray, "batch length"]], Float[np.ndarray, "batch swap"]]


@dataclass(frozen=True)
class Episode:
    """The course of one greedy sort.

    Attributes:
        states: The sequence at the start and after each swap, in the values given.
        actions: The swaps; `actions[i]` leads from `states[i]` to `states[i + 1]`.
        sorted: Whether the last state is sorted. If not, it repeats an earlier state: the agent is in a loop.
    """

    states: list[list[Any]]
    actions: list[int]
    sorted: bool


class Agent(TrainedModel):
    """A policy that sorts `length` distinct numbers by adjacent swaps.

    Get one from `train_agent`, `load`, `reference_agent` or `Agent.from_model`. Its methods take one sequence or a
    batch, as lists, tuples, arrays or tensors. Only the order of the numbers matters.

    Example:
        >>> agent = si.reference_agent(length=3)
        >>> agent.act([10, 30, 20])
        1
        >>> agent.sort([30, 10, 20]).states
        [[30, 10, 20], [10, 30, 20], [10, 20, 30]]
    """

    kind = "agent"
    source: AdaptedModel | None = None  # the compiled policy that this agent was made from, if any

    def __init__(
        self,
        network: Network,
        adapter: Adapter | None = None,
        training: Training | None = None,
        critic: Network | None = None,
    ) -> None:
        super().__init__(network, adapter or Adapter.for_agent(network.architecture.n_ctx), training)
        self.critic_network = critic
        if not (self.adapter.ranked and self.adapter.last_only) or len(self.adapter.columns) != self.length - 1:
            raise ValueError("an agent's adapter must rank its input, and output a logit for each adjacent pair.")

    @classmethod
    def from_model(cls, model: HookedTransformer | AdaptedModel, *, length: int | None = None) -> Agent:
        """An agent around an existing model, which it shares and does not copy.

        Args:
            model: A `HookedTransformer` with n tokens and n-1 logits, or a compiled swap policy. It is read at the
                last position.
            length: For a compiled policy, the number of items; the most that it can take unless given.
        """
        source = adapted(model)
        if source.kind == "sorter":
            raise TypeError("this needs an agent, which chooses swaps, but got a sorter, which outputs a sequence.")
        if isinstance(source, Agent) or is_hooked_transformer(model):
            architecture = source.network.architecture
            adapter = source.adapter if isinstance(source, Agent) else Adapter.for_agent(architecture.d_vocab)
            items = checked_length(adapter.max_length)
            if is_hooked_transformer(model) and (architecture.d_vocab_out != items - 1 or architecture.n_ctx < items):
                raise ValueError(
                    f"an agent with d_vocab={items} needs d_vocab_out={items - 1} and n_ctx of at least {items}, but "
                    f"the model has {architecture.d_vocab_out} and {architecture.n_ctx}. See sortinterp.agent_config."
                )
            if length is not None and checked_length(length) != items:
                raise ValueError(f"this model sorts {items} items, not {length}. Leave length out.")
            agent = cls(source.network, adapter)
            agent.source = getattr(source, "source", None)
        else:
            agent = cls(source.network, _policy_adapter(source.adapter, length))
            agent.source = source
        return agent

    @property
    def length(self) -> int:
        """The number of items that the agent sorts."""
        return self.adapter.max_length

    @property
    def task(self) -> SwapTask:
        """The task that the agent acts on."""
        return SwapTask(self.length)

    @property
    def critic(self) -> HookedTransformer | None:
        """The value model that PPO trained beside the policy; None if there was none."""
        return None if self.critic_network is None else self.critic_network.module

    def policy(self) -> Policy:
        """A function from permutations of 0..length-1 to swap logits, for the model as it is now."""
        if folding_obstacle(self) is None:
            return fold(self).logits
        return lambda permutations: self.output_logits(self.adapter.tokens(permutations))[:, 0]

    def logits(self, sequence: Any) -> Float[np.ndarray, "*batch swap"]:
        """The logit of each swap."""
        return for_one_or_many(lambda values: self.policy()(ranks(values, self.length)), sequence)

    def probabilities(self, sequence: Any) -> Float[np.ndarray, "*batch swap"]:
        """The probability of each swap."""
        return softmax(self.logits(sequence) / self.adapter.temperature)

    def act(self, sequence: Any) -> Any:
        """The greedy action i, which swaps items i and i+1: an int for one sequence, an array for a batch."""
        logits = self.logits(sequence)
        return int(logits.argmax()) if logits.ndim == 1 else logits.argmax(axis=1)

    def sort(self, sequence: Any) -> Any:
        """Swap greedily until the sequence is sorted or a state repeats: an `Episode`, or a list for a batch."""
        values, single = as_batch(sequence)
        permutations, policy = ranks(values, self.length), self.policy()
        episodes = [_play(policy, row.tolist(), start[None]) for row, start in zip(values, permutations, strict=True)]
        return episodes[0] if single else episodes

    def __repr__(self) -> str:
        shape, training = self.network.architecture, self.training
        fields = [f"length={self.length}", f"d_model={shape.d_model}"]
        fields += [f"{name}={getattr(shape, name)}" for name in ("n_layers", "n_heads") if getattr(shape, name) != 1]
        if training.methods:
            fields += [f"steps={training.steps:_}", f"seed={training.seed}", f"by={'+'.join(training.methods)}"]
        return f"Agent({', '.join(fields)})"

    def _networks(self) -> dict[str, Network]:
        return super()._networks() | ({} if self.critic_network is None else {"critic/": self.critic_network})

    def to_file(self) -> ModelFile:
        content = super().to_file()
        if self.critic_network is not None:
            content.header["critic_config"] = self.critic_network.architecture.to_json()
        return content

    @classmethod
    def _from_stored(cls, content: ModelFile, prefix: str, training: Training) -> Self:
        agent = super()._from_stored(content, prefix, training)
        if "critic_config" in content.header and (not prefix or content.group(prefix + "critic/")):
            agent.critic_network = stored_network(content, prefix + "critic/", "critic_config")
        return agent


def as_agent(model: Any) -> Agent:
    """`model` as an agent, for the probes that need one."""
    return model if isinstance(model, Agent) else Agent.from_model(model)


def _play(policy: Policy, values: list[Any], state: Int[np.ndarray, "1 length"]) -> Episode:
    ascending = sorted(values)
    states, actions, seen = [values], [], set()
    while not is_sorted(state)[0] and state.tobytes() not in seen:
        seen.add(state.tobytes())
        action = policy(state).argmax(axis=1)
        state = swapped(state, action)
        actions.append(int(action[0]))
        states.append([ascending[rank] for rank in state[0]])
    return Episode(states, actions, bool(is_sorted(state)[0]))


def _policy_adapter(source: Adapter, length: int | None) -> Adapter:
    """The adapter that reads a sequence model's last output as a swap, with rank r fed as its r-th smallest value."""
    most = min(source.max_length, len(source.vocab))
    length = checks.whole("length", most if length is None else length, max(2, source.min_length), most)
    columns = dict(zip(source.output_values or (), source.columns, strict=False))
    swaps = tuple(range(checked_length(length) - 1))
    if missing := [swap for swap in swaps if swap not in columns]:
        raise ValueError(
            f"a swap policy for length {length} must be able to output each of 0 to {length - 2}, but this model "
            f"cannot output {missing}. Try sortinterp.rasp.first_descent()."
        )
    ascending = sorted(zip(source.vocab, source.token_ids, strict=True))[:length]
    return dataclasses.replace(
        Adapter.for_agent(length),
        token_ids=tuple(token for _, token in ascending),
        columns=tuple(columns[swap] for swap in swaps),
        prefix=source.prefix,
        temperature=source.temperature,
    )
