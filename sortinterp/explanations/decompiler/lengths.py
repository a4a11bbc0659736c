"""Which of a program's numbers stand for the input's length, and which tie it to the length that it was fitted at."""

from __future__ import annotations

from sortinterp.explanations.decompiler.codes import NOTHING
from sortinterp.explanations.decompiler.program import POSITION, InOrder, Program, Sum, Variable, holds_positions
from sortinterp.explanations.decompiler.sample import Sample
from sortinterp.explanations.decompiler.words import signed
from sortinterp.tasks.sequence import SequenceTask

_BACKWARDS = Sum(((-1, POSITION),))
_MULTIPLES = {-1: " - len(sequence)", 0: "", 1: " + len(sequence)", 2: " + 2 * len(sequence)"}


class Lengths:
    """On inputs of one layout, the length looks like a constant: the search finds "3 - the current position"."""

    def __init__(self, sample: Sample, task: SequenceTask | None) -> None:
        self._batch = sample.groups[-1].batch
        self._has_one_layout = len({batch.n_positions for _, batch in sample.groups}) == 1
        self._padded_to = None if task is None or task.pad is None else task.length
        self._generates = task is not None and task.autoregressive
        self._stops_by_count = self._generates and task is not None and task.eos is None

    def offset(self, variable: Variable, constant: float) -> str:
        """A constant as it is added to a variable: in terms of the length, if it stands for that."""
        times = self._times_the_length(variable, constant)
        return _MULTIPLES[times] + signed(constant - times * self._batch.length)

    def _times_the_length(self, variable: Variable, constant: float) -> int:
        """Two constants are known: those that match the k-th output with the k-th item, from either end."""
        if not self._has_one_layout or self._padded_to is not None:
            return 0
        first_output = self._batch.positions[self._batch.output_positions][0] if self._generates else 0
        if variable == _BACKWARDS and constant == first_output + self._batch.length - 1:
            return 2 if self._generates else 1
        return -1 if variable == POSITION and constant == -first_output < -1 else 0

    def guard(self, program: Program) -> list[str]:
        """Statements that refuse an input of a length at which the program's numbers would mean something else."""
        if not (self._has_one_layout and self._is_tied(program)):
            return []
        length = self._padded_to or self._batch.length
        test, which = ("!=", f"{length}") if self._padded_to is None else (">", f"at most {length}")
        message = f"this program's numbers were fitted for {which} items, and do not hold for {{len(sequence)}}."
        return [f"if len(sequence) {test} {length}:", f'    raise ValueError(f"{message}")']

    def _is_tied(self, program: Program) -> bool:
        conditions = [each for line in program.lines for each in line.rule.conditions if holds_positions(each.key)]
        offsets = [(each.query, each.constant) for each in conditions]
        offsets += [(part.index, part.offset) for part in program.parts if isinstance(part, InOrder)]
        tabled = [each for readout in program.readouts.values() if readout.size for each in readout.variables]
        has_fitted_count = self._stops_by_count and self._batch.n_outputs not in (1, self._batch.length)
        return has_fitted_count or any(map(holds_positions, tabled)) or not all(self._holds(*each) for each in offsets)

    def _holds(self, variable: Variable | None, constant: float) -> bool:
        """Whether a position means the same at any length: the first, a neighbour, or one written with the length."""
        if variable is None:
            return constant in (0, NOTHING)
        return bool(self._times_the_length(variable, constant)) or (variable != _BACKWARDS and abs(constant) <= 1)
