"""What a program is lowered to: variables in the residual stream, and the heads and neurons that write them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sortinterp.rasp.values import Value

MAX_VALUES = 8192  # of one variable
MAX_TABLE = 2**22  # combinations of values that one function is called on
MAX_PARAMETERS = 2**27  # 512 MB in float32


class CompileError(ValueError):
    """A program cannot be compiled, or its weights failed their check.

    Example:
        >>> try:
        ...     si.rasp.compile(si.rasp.sort(), vocab=range(10**6), max_length=10)
        ... except si.rasp.CompileError as error:
        ...     print(str(error)[:24])
        the program is too large
    """


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise CompileError(
            f"the program is too large to compile: {what} would come to at least {size:,}, and the limit is "
            f"{limit:,}. Use a smaller vocab or max_length, or operations that take fewer values."
        )


@dataclass(eq=False)
class Variable:
    """A part of the residual stream: a dimension for each value, or one dimension that holds a number.

    Attributes:
        values: Every value that it may take. None for a number whose values nothing has needed to know.
        at_bos: What its dimensions hold at BOS, if not zero. Whatever reads it takes that away again.
    """

    name: str
    numerical: bool
    values: tuple[Value, ...] | None
    at_bos: Float[np.ndarray, " dimension"] | None = None

    @property
    def known_values(self) -> tuple[Value, ...]:
        assert self.values is not None
        return self.values

    @property
    def width(self) -> int:
        return 1 if self.numerical else len(self.known_values)


class Match(NamedTuple):
    """A condition on a key and a query, as a table over the values of two categorical variables."""

    keys: Variable
    queries: Variable
    table: Bool[np.ndarray, "query key"]


class Head(NamedTuple):
    """A head that attends evenly to the positions that meet every match.

    One that `counts` attends to BOS as well, and writes its share, 1 / (count + 1). Any other attends to BOS only if
    nothing else is selected; it writes the mean of `source @ copy`, or there the output's `at_bos`.
    """

    output: Variable
    matches: list[Match]
    source: Variable | None = None
    copy: Float[np.ndarray, "source output"] | None = None

    @property
    def counts(self) -> bool:
        return self.source is None

    @property
    def inputs(self) -> list[Variable]:
        read = [variable for match in self.matches for variable in (match.keys, match.queries)]
        return read if self.source is None else [*read, self.source]


class Neurons(NamedTuple):
    """ReLU neurons that write one variable. They are silent at BOS, where `bias` does not apply."""

    output: Variable
    reads: list[tuple[Variable, Float[np.ndarray, "dimension neuron"]]]
    bias: Float[np.ndarray, " neuron"]
    writes: Float[np.ndarray, "neuron dimension"]

    @property
    def inputs(self) -> list[Variable]:
        return [variable for variable, _ in self.reads]


@dataclass
class Plan:
    """A lowered program. `parts` is in an order in which each comes after those that write its inputs."""

    tokens: Variable
    indices: Variable
    parts: list[Head | Neurons] = field(default_factory=list)
    by_step: dict[int, Variable] = field(default_factory=dict)

    @property
    def variables(self) -> list[Variable]:
        return [self.tokens, self.indices, *(part.output for part in self.parts)]
