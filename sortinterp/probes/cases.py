"""The cases of a proof: sets of inputs that end in one token, and how to divide one that is too hard.

A cell is a token at a position. Once the last token is fixed, each cell has one attention score.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from sortinterp.models.folding import Folded

Cells = Bool[np.ndarray, "token position"]


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs on which a swap must not be chosen if its pair is in order.

    Attributes:
        last: The last token of every input.
        action: The swap.
        allowed: The cells that an input may use.
        placed: Cells that every input uses. No other cell of their rows and columns is allowed.
        needed: Cells of which an input uses at least one, unless every token is placed. None of them is placed.
        excluded: Inputs that are left out, since the agent has been run on them.
    """

    last: int
    action: int
    allowed: Cells
    placed: Cells
    needed: Cells
    excluded: tuple[tuple[int, ...], ...] = ()

    @property
    def is_empty(self) -> bool:
        """Whether some token has no position left, or some position no token."""
        return not (self.allowed.any(axis=0).all() and self.allowed.any(axis=1).all())

    @property
    def only_input(self) -> tuple[int, ...] | None:
        """The case's one input, if every token is placed."""
        return tuple(self.placed.argmax(axis=0).tolist()) if self.placed.any(axis=0).all() else None

    def placing(self, token: int, position: int) -> Case:
        """The inputs with this token at this position, which meets any need."""
        allowed, placed = self.allowed.copy(), self.placed.copy()
        allowed[token], allowed[:, position] = False, False
        allowed[token, position] = placed[token, position] = True
        return dataclasses.replace(self, allowed=allowed, placed=placed, needed=allowed & ~placed)

    def without(self, tokens: tuple[int, ...]) -> Case:
        return dataclasses.replace(self, excluded=(*self.excluded, tokens))


def first_cases(length: int) -> list[Case]:
    """A case for each last token and swap. High last tokens come first, since nearly sorted inputs end in them."""
    every = np.ones((length, length), bool)
    return [
        Case(last, action, every, ~every, every).placing(last, length - 1)
        for last in reversed(range(length))
        for action in range(length - 1)
    ]


def cell_scores(folded: Folded, last: int) -> Float[np.ndarray, "token position"]:
    """The attention score of each cell, in an input that ends in `last`."""
    by_token, by_position = folded.qk[0, last].reshape(2, -1)
    return by_token[:, None] + by_position


def split(folded: Folded, case: Case) -> list[Case]:
    """Divide a case by whether an input uses one of the most attended cells that are still open.

    Where it does, the softmax's denominator cannot be small beside the largest coefficient. Where it does not, those
    large coefficients are gone. So both parts are better scaled. The case must have a token that is not placed.
    """
    cells = np.argwhere(case.needed)
    if len(cells) <= 1:
        return [case.placing(*cell) for cell in cells]
    scores = cell_scores(folded, case.last)[case.needed]
    count = np.clip((scores > (scores.max() + scores.min()) / 2).sum(), 1, len(cells) // 2)
    top = np.zeros_like(case.needed)
    top[tuple(cells[np.argsort(-scores, kind="stable")[:count]].T)] = True
    using = dataclasses.replace(case, needed=top)
    avoiding = dataclasses.replace(case, allowed=case.allowed & ~top, needed=case.needed & ~top)
    return [split(folded, part)[0] if part.needed.sum() == 1 else part for part in (avoiding, using)]
