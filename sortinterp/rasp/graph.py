"""A program as a graph: its steps in order, their names, and the record of each that a compiled model keeps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sortinterp.rasp.language import Indices, RASPExpr, SOp, Tokens

BOS = "BOS"


class Label(NamedTuple):
    """What a residual dimension holds. `value` is None for a numerical operation, which has just one dimension."""

    operation: str
    value: Any


@dataclass(frozen=True)
class Operation:
    """One step of a program, and where a model computes it.

    Attributes:
        name: Its name, which no other step of the program has.
        kind: What it is, such as `"select"` or `"aggregate"`; `"helper"` if the compiler added it.
        inputs: The names of the steps that it reads.
        encoding: `"categorical"` or `"numerical"`; None for a selector, which has no residual dimensions.
        layer: The layer that writes it; None for an embedding or a selector.
        head: The attention head that computes it, if one does.
        neurons: The MLP neurons that compute it, if any do.
    """

    name: str
    kind: str
    inputs: tuple[str, ...] = ()
    encoding: str | None = None
    layer: int | None = None
    head: int | None = None
    neurons: tuple[int, ...] = ()


def walk(programs: Iterable[RASPExpr]) -> list[RASPExpr]:
    """Every step of the programs once, each after its inputs."""
    done: dict[int, RASPExpr] = {}
    stack = list(programs)[::-1]
    while stack:
        waiting = [child for child in stack[-1].children if id(child) not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            step = stack.pop()
            done.setdefault(id(step), step)
    return list(done.values())


class Names:
    """A different name for each step: a second `map` is `map_2`."""

    def __init__(self, steps: Iterable[RASPExpr]) -> None:
        self._taken = {"tokens", "indices", BOS}
        self._names: dict[int, str] = {}
        for step in sorted(steps, key=lambda step: step.given_name is None):  # the user's names come first
            self._names[id(step)] = step.kind if isinstance(step, Tokens | Indices) else self.fresh(step.name)

    def fresh(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name

    def __getitem__(self, step: RASPExpr) -> str:
        return self._names[id(step)]


def operations_of(steps: list[RASPExpr], names: Names) -> list[Operation]:
    """The records of the steps, as yet without places in a model."""
    records: dict[str, Operation] = {}
    for step in steps:
        numerical = isinstance(step, SOp) and step.is_numerical and bool(step.children)
        encoding = ("numerical" if numerical else "categorical") if isinstance(step, SOp) else None
        inputs = tuple(names[child] for child in step.children)
        records.setdefault(names[step], Operation(names[step], step.kind, inputs, encoding))
    return list(records.values())
