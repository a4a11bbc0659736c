"""An agent's scores, and how they show in a terminal and in a notebook."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class HeadScores:
    """The attention metrics of one head. `Scores` describes the fields."""

    layer: int
    head: int
    raw_order: float
    orientation: int
    order: float
    order_null: float
    top1: float
    top2: float
    top1_null: float
    top2_null: float


@dataclass(frozen=True, repr=False)
class Scores(HeadScores):
    """How well an agent sorts, and how far the last row of its attention explains its choice.

    Attributes:
        accuracy: The share of inputs on which the chosen pair is out of order.
        accuracy_null: The accuracy of a swap chosen at random.
        wrong: The number of inputs on which the chosen pair is in order.
        sorted_share: The share of inputs from which the greedy policy reaches sorted order.
        layer: The layer of the head with the highest `order`. The attention metrics are that head's.
        head: Its index in the layer.
        raw_order: The share of position pairs on which attention scores and tokens agree in order.
        orientation: +1 if attention rises with the token, -1 if it falls.
        order: The larger of `raw_order` and 1 - `raw_order`.
        order_null: The mean `order` of untrained agents of the same shape, each at its own best head.
        top1: The share of chosen swaps that are at the largest attention gap.
        top2: The share of chosen swaps that are at one of the two largest gaps.
        top1_null: The `top1` of a correct swap chosen at random.
        top2_null: The `top2` of a correct swap chosen at random.
        n_inputs: The number of inputs scored.
        exhaustive: Whether those were all the unsorted permutations.
    """

    accuracy: float
    accuracy_null: float
    wrong: int
    sorted_share: float
    n_inputs: int
    exhaustive: bool
    _heads: tuple[HeadScores, ...]
    _inputs: str

    @property
    def heads(self) -> pd.DataFrame:
        """The attention metrics of every head, a row per (layer, head)."""
        import pandas as pd

        return pd.DataFrame(map(dataclasses.asdict, self._heads))

    def to_dict(self) -> dict[str, Any]:
        """The scores as flat JSON values."""
        names = ["accuracy", "sorted_share", *(field.name for field in dataclasses.fields(self))]
        return {name: getattr(self, name) for name in names if not name.startswith("_")}

    def _title(self) -> str:
        several = f", layer {self.layer} head {self.head} (best-ordered of {len(self._heads)})"
        return f"Scores over {self._inputs}" + several * (len(self._heads) > 1)

    def _rows(self) -> list[tuple[str, str, str, str]]:
        trend = "rises" if self.orientation > 0 else "falls"
        rows = [
            ("accuracy", self.accuracy_null, f"{self.wrong:,} wrong; null: a random swap"),
            ("sorted_share", None, "starts that end sorted, not in a loop"),
            ("order", self.order_null, f"attention {trend} with the token; null: untrained agents"),
            ("top1", self.top1_null, "swap at the largest gap; null: a random correct swap"),
            ("top2", self.top2_null, "swap at one of the two largest gaps; null: likewise"),
        ]
        return [(name, share_text(getattr(self, name)), share_text(null), note) for name, null, note in rows]

    def __repr__(self) -> str:
        rows = [("", "value", "null", ""), *self._rows()]
        lines = [f"  {name:<13}{value:<10}{null:<8}{note}".rstrip() for name, value, null, note in rows]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"

        header = line("th", ("metric", "value", "null", "meaning"))
        body = "".join(line("td", row) for row in self._rows())
        return f"<table><caption>{self._title()}</caption><thead>{header}</thead><tbody>{body}</tbody></table>"
