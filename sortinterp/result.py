"""`Result`, the base of every result that is no DataFrame, and how numbers are written in sentences and tables."""

from __future__ import annotations

import html
import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from pkgutil import resolve_name

from sortinterp.lazy import pd

Rows = Sequence[Sequence[object]]  # a small table, whose first row is its header

_LINE_WIDTH = 110

# On a phone, each row of a table inside `.cards` is a card, so that no verdict lies off the screen. A cell names its
# column in `data-name`. Notebooks, saved pages and the site share these rules, which must outrank those of each.
CARD_STYLE = """@media screen and (max-width: 700px) { .cards:has(td[data-name]) {
  :is(div, table, tbody) { display: block !important; }
  :is(thead, td:empty) { display: none; }
  tr { display: flex; flex-wrap: wrap; gap: 0.1em 1.2em; padding: 0.5em !important; border-top: 1px solid #8885; }
  td { padding: 0 !important; border: 0 !important; text-align: left !important; overflow-wrap: anywhere; }
  td:first-child { flex-basis: 100%; font-weight: 600; }
  td[data-name]::before { content: attr(data-name) ": "; font-weight: 400; opacity: 0.75; }
} }"""


def percent(share: float) -> str:
    """A share as `91.3%`, with more places wherever a near miss would otherwise read as 0% or 100%."""
    return f"{round(100 * share, _places(100 * min(share, 1 - share), least=1)):.12g}%"


def number(value: float) -> str:
    """A number as `0.913` or `12,345`: to three digits, or as many more as keep a near miss from reading as 1."""
    if 999.5 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.{_places(1 - value, least=3)}g}"


def counted(count: int, noun: str) -> str:
    """A count with its noun, as `1 pair` or `1,024 pairs`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def tried_inputs(count: int, exhaustive: bool) -> str:
    """`all 719 inputs`, or `300 inputs` where there are others."""
    return f"all {count:,} inputs" if exhaustive else counted(count, "input")


def _places(gap: float, least: int) -> int:
    """The decimal places at which `gap` shows. One as small as rounding error is not meant to."""
    return max(least, math.ceil(-math.log10(gap) - 1e-9)) if gap > 1e-10 else least


def rows_of(table: pd.DataFrame) -> Rows:
    """A DataFrame as the table of a `Result`, without its index."""
    cells = table.astype(object).where(table.notna(), None)
    return [list(table.columns), *cells.itertuples(index=False)]


def html_table(rows: Rows) -> str:
    """A table as HTML, which `CARD_STYLE` fits to a phone."""
    header, *body = ([html.escape(_cell(value)) for value in row] for row in rows)
    head = "".join(f'<th style="text-align: left">{name}</th>' for name in header)
    cell = '<td data-name="{}" style="text-align: left">{}</td>'
    lines = "".join(f"<tr>{''.join(map(cell.format, header, row))}</tr>" for row in body)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{lines}</tbody></table>"
    return f'<div class="cards" style="overflow-x: auto">{table}</div>'


class Result(ABC):
    """Prints as a few sentences and perhaps a small table, and in a notebook also shows the figure of `show`.

    A subclass that is a dataclass needs `repr=False`, or its own `__repr__` replaces this one.
    """

    @abstractmethod
    def _sentences(self) -> Sequence[str]:
        """The result in words, the most important first. Each entry is printed on a line of its own."""

    def _table(self) -> Rows:
        """A few rows to show under the words. Numbers are written by `number`, and None and NaN are left blank."""
        return []

    def _legend(self) -> str:
        """What the table's columns mean, for a reader who has not seen them before. It stands under the table."""
        return ""

    def _code(self) -> str:
        """Source code that a notebook shows under the table."""
        return ""

    def _has_figure(self) -> bool:
        """Whether a notebook draws the result unasked."""
        return True

    def __repr__(self) -> str:
        lines = [_filled(sentence) for sentence in self._sentences()]
        rows = [[_cell(value) for value in row] for row in self._table()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if legend := self._legend():
            lines.append(_filled(legend))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(sentence)}</p>" for sentence in self._sentences()]
        if rows := self._table():
            parts += [f"<style scoped>{CARD_STYLE}</style>", html_table(rows)]
        if legend := self._legend():
            parts.append(f"<p>{html.escape(legend)}</p>")
        if code := self._code():
            parts.append(f'<pre style="overflow-x: auto; white-space: pre">{html.escape(code)}</pre>')
        return "\n".join(parts)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
        if self._has_figure():
            try:
                display(resolve_name("sortinterp:show")(self))  # by name, since the views import the results
            except ValueError as error:  # such as a result with too many panels
                print(f"No figure: {error}")


def _filled(words: str) -> str:
    return textwrap.fill(words, _LINE_WIDTH, subsequent_indent="  ")


def _cell(value: object) -> str:
    if isinstance(value, Real) and not isinstance(value, bool):
        return "" if math.isnan(value) else number(float(value))
    return "" if value is None else str(value)
