"""The colour of each operation of a program, the same in every view of it."""

from collections.abc import Iterable

from sortinterp.rasp.graph import Operation
from sortinterp.views.core import theme

_HUES = [colour for colour in theme.COLOURS if colour not in (theme.GREY, theme.INK)]


def operation_colours(operations: Iterable[Operation]) -> dict[str, str]:
    """Colours in turn for the program's variables, and grey for selectors and the compiler's helpers."""
    colours: dict[str, str] = {}
    for operation in operations:
        used = sum(colour != theme.GREY for colour in colours.values())
        is_variable = operation.encoding is not None and operation.kind != "helper"
        colours[operation.name] = _HUES[used % len(_HUES)] if is_variable else theme.GREY
    return colours
