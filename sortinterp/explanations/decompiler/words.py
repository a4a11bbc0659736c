"""A program in words: the names of its lines and variables, what each line does, and the name of a known algorithm."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction

from sortinterp.explanations.decompiler.codes import NOTHING, Codes
from sortinterp.explanations.decompiler.program import (
    ITSELF,
    POSITION,
    ROLE,
    TOKEN,
    Best,
    Condition,
    Copy,
    Count,
    Form,
    Given,
    InOrder,
    Line,
    Mean,
    MostFrequent,
    Program,
    Readout,
    Rule,
    Same,
    Sum,
    Variable,
    holds_tokens,
    needed_by,
)
from sortinterp.explanations.decompiler.sample import PREFIX, ROLES
from sortinterp.rasp.values import Value

UNNAMED = "program"
ALGORITHMS = {
    "successor": "it outputs the least item above its last output",
    "predecessor": "it outputs the greatest item below its last output",
    "induction": "it finds the item that follows its last output, and copies it",
    "backward induction": "it finds its last output among the items, and copies the item before it",
    "position": "it copies each output from a position that it works out from the current one",
    "rank": "each item works out its place, and is fetched from there",
    "count": "it counts each value, and reads the answer from the running totals",
    "most frequent": "it counts each value, and outputs the commonest",
    "mean": "it takes a mean over the items, and its output depends on that alone",
}

_PREVIOUS = Condition(POSITION, "==", POSITION, -1)
_SAME = Condition(TOKEN, "==", TOKEN)
_NEXT_ABOVE = Rule((Condition(TOKEN, ">", TOKEN),), Best(TOKEN, -1))
_NEXT_BELOW = Rule((Condition(TOKEN, "<", TOKEN),), Best(TOKEN, 1))
_KNOWN_RULES = {
    Rule(): ("all", "all tokens"),
    Rule((_PREVIOUS,)): ("previous", "the previous token"),
    Rule((Condition(POSITION, "==", POSITION, 1),)): ("following", "the following token"),
    ITSELF: ("own", "itself"),
    Rule((Condition(POSITION, "<=", POSITION),)): ("so_far", "all tokens so far"),
    Rule((Condition(POSITION, "<", POSITION),)): ("earlier", "all earlier tokens"),
    Rule((Condition(POSITION, ">", POSITION),)): ("later", "all later tokens"),
    Rule((_SAME,)): ("same", "the copies of the current token"),
    Rule((Condition(TOKEN, "<", TOKEN),)): ("smaller", "the tokens below the current one"),
    Rule((Condition(TOKEN, "<=", TOKEN),)): ("not_larger", "the tokens that are at most the current one"),
    Rule((Condition(TOKEN, ">", TOKEN),)): ("larger", "the tokens above the current one"),
    Rule(best=Best(TOKEN, -1)): ("least", "the least token"),
    Rule(best=Best(TOKEN, 1)): ("greatest", "the greatest token"),
    _NEXT_ABOVE: ("next_above", "the least token above the current one"),
    _NEXT_BELOW: ("next_below", "the greatest token below the current one"),
}
_COMPARED = {"==": "is", "!=": "is not", ">": "is above", "<": "is below", ">=": "is at least", "<=": "is at most"}
_OF_ROLE = ("the items", "the padding", "the separator", "the answer", "BOS")
_MOST_ENTRIES = 4  # of a table that is spelt out


class Words:
    """Names and descriptions for some lines, and for any variable that is read through them."""

    def __init__(self, codes: Codes, roles: Iterable[int], lines: Iterable[Line]) -> None:
        self.codes, self._roles, self._names = codes, set(roles) - {PREFIX}, dict[Variable | Line, str]()
        for line in lines:
            self.name(line)

    def name(self, part: Variable | Line) -> str:
        """A Python name that no other part has."""
        if part not in self._names:
            wanted, taken = self._wanted_name(part), set(self._names.values())
            numbered = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
            self._names[part] = next(name for name in numbered if name not in taken)
        return self._names[part]

    def _wanted_name(self, part: Variable | Line) -> str:
        match part:
            case Line() if (code := part.counted_value) is not None and len(_without_role(part.rule).conditions) == 1:
                return f"value_{self.codes.of_values.tolist().index(code)}"
            case Line() if any(each.key != each.query and each.query == TOKEN for each in part.rule.conditions):
                return "lookup"
            case Line():
                return _KNOWN_RULES.get(_without_role(part.rule), ("match",))[0]
            case Given(name):
                return name
            case Copy(line, source):
                return f"{self.name(line)}_{self.name(source)}"
            case Count(line):
                return f"{self.name(line)}_count"
            case Mean(line, _):
                return f"{self.name(line)}_mean"
        return {Same: "is_equal", Sum: "place", MostFrequent: "most_frequent", InOrder: "in_order"}[type(part)]

    def constant(self, variable: Variable, code: float) -> Value:
        """One of a variable's values, as the user knows it."""
        return self.codes.token(code) if holds_tokens(variable) else self.codes.constant(code)

    def rule(self, rule: Rule) -> str:
        """The keys that a rule selects, to follow "attends to"."""
        among = "".join(f" among {_OF_ROLE[int(each.constant)]}" for each in rule.conditions if each.key == ROLE)
        if (rule := _without_role(rule)) in _KNOWN_RULES:
            return _KNOWN_RULES[rule][1] + among
        text = "the tokens" if rule.best is None else "the token"
        if rule.best is not None:
            text += f" with the {'least' if rule.best.sign < 0 else 'greatest'} {self._of_key(rule.best.variable)}"
        clauses = " and ".join(f"whose {self._condition(each)}" for each in rule.conditions)
        return f"{text}{among} {clauses}".strip()

    def _condition(self, condition: Condition) -> str:
        key, comparison, query, constant = condition
        if query is None:
            other = "missing" if constant == NOTHING else repr(self.constant(key, constant))
        elif isinstance(query, Sum):
            other = sum_of((factor, f"the current {self.name(term)}") for factor, term in query.terms)
            other = f"{constant:.0f} - {other[1:]}" if other.startswith("-") else other + signed(constant)
        else:
            other = "the current one" if query == key else f"the current {self.variable(query)}"
            other += signed(constant)
        return f"{self._of_key(key)} {_COMPARED[comparison]} {other}"

    def _of_key(self, variable: Variable) -> str:
        return "value" if variable == TOKEN else self.variable(variable)

    def variable(self, variable: Variable) -> str:
        match variable:
            case Sum(terms):
                return sum_of((factor, self.name(term)) for factor, term in terms)
            case Same(first, float() as code):
                return f"({self.name(first)} == {self.constant(first, code)!r})"
            case Same(first, second) if not isinstance(second, float):
                return f"({self.name(first)} == {self.name(second)})"
        return self.name(variable)

    def line(self, line: Line, *, even: bool) -> str:
        heads = f"head {line.heads[0]} attends"
        if len(line.heads) > 1:
            heads = f"heads {listed(map(str, line.heads))} attend"
        keys = f"{'evenly ' if even else ''}to {self.rule(line.rule)}"
        if Form.WEIGHTED in line.cells.values():
            keys = f"to {self.rule(line.rule)}, with a fixed weight for each value"
        name = f"the program's line {self.name(line)!r}"
        return f"In layer {line.layer}, {self.from_roles(line.roles)}{heads} {keys} ({name})."

    def from_roles(self, roles: Iterable[int]) -> str:
        """A phrase that says at which queries something holds; empty if it holds at all."""
        return "" if self._roles == set(roles) else f"from {of_roles(roles)}, "

    def readout(self, readout: Readout) -> str:
        """What the output is, to follow "the output is"."""
        variables, output = readout.variables, self.codes.output
        if readout.thresholds:
            cases = [
                f"{output(each.output)!r} if it {_COMPARED[each.comparison]} {fraction(each.limit)}"
                for each in readout.thresholds
            ]
            assert readout.default is not None
            return (
                f"set by {self._meaning(variables[0])}: {', else '.join(cases)}, and else {output(readout.default)!r}"
            )
        if readout.default is not None and not readout.table:
            return f"always {output(readout.default)!r}"
        if readout.default is not None or len(readout.table) > _MOST_ENTRIES:
            return f"looked up in a table by {listed(map(self._meaning, variables))}"
        cases = [
            f", or {output(each)!r} if "
            + ("there is none" if code == NOTHING else f"that is {self.codes.token(code)!r}")
            for (code,), each in readout.table.items()
        ]
        return self._meaning(variables[0]) + "".join(cases)

    def _meaning(self, variable: Variable) -> str:
        match variable:
            case Given(name):
                return f"the current {name}"
            case Copy(line, source):
                return f"the {self.variable(source)} that {self.name(line)!r} reads"
            case Count(line):
                return f"the number of tokens that {self.name(line)!r} reads"
            case Mean(line, source):
                return f"the mean {self.variable(source)} that {self.name(line)!r} reads"
            case MostFrequent():
                return "the commonest of the values that were counted"
            case InOrder(_, index, offset):
                return f"the first value whose running total is above {self.variable(index)}{signed(offset)}"
        return self.variable(variable)


def _without_role(rule: Rule) -> Rule:
    return rule._replace(conditions=tuple(each for each in rule.conditions if each.key != ROLE))


def algorithm_name(program: Program, role: int) -> str:
    """The name of the algorithm by which a program gives its outputs at a role; `UNNAMED` if it is no known one."""
    variable, *others = program.readouts[role].variables
    if others:
        return UNNAMED
    if isinstance(variable, Copy) and holds_tokens(variable):
        return _name_of_copy(_without_role(variable.line.rule), variable.source)
    return {InOrder: "count", MostFrequent: "most frequent", Mean: "mean"}.get(type(variable), UNNAMED)


def _name_of_copy(rule: Rule, source: Variable) -> str:
    def is_previous_token(variable: Variable) -> bool:
        return isinstance(variable, Copy) and variable.source == TOKEN and _PREVIOUS in variable.line.rule.conditions

    def is_rank(variable: Variable) -> bool:
        conditions = variable.line.rule.conditions if isinstance(variable, Count) else ()
        return any(each.key == each.query == TOKEN and each.comparison not in ("==", "!=") for each in conditions)

    if source != TOKEN:
        return "backward induction" if is_previous_token(source) and _SAME in rule.conditions else UNNAMED
    if rule in (_NEXT_ABOVE, _NEXT_BELOW):
        return "successor" if rule == _NEXT_ABOVE else "predecessor"
    if any(is_previous_token(each.key) and each[1:] == ("==", TOKEN, 0) for each in rule.conditions):
        return "induction"
    if any(is_rank(each.key) for each in rule.conditions):
        return "rank"
    is_by_position = any(each[:2] == (POSITION, "==") and each.query is not None for each in rule.conditions)
    reads_no_item = not any(isinstance(each, Copy) and holds_tokens(each) for each in needed_by(rule.variables))
    return "position" if is_by_position and reads_no_item and TOKEN not in rule.variables else UNNAMED


def listed(parts: Iterable[str]) -> str:
    *first, last = parts
    return f"{', '.join(first)} and {last}" if first else last


def of_roles(roles: Iterable[int]) -> str:
    return listed(_OF_ROLE[role] for role in sorted(roles))


def role_names(roles: Iterable[int]) -> tuple[str, ...]:
    return tuple(ROLES[role] for role in sorted(roles))


def signed(offset: float) -> str:
    """An offset as it follows a term: ` + 1`, ` - 2`, or nothing."""
    return f" {'+' if offset > 0 else '-'} {abs(offset):.0f}" if offset else ""


def sum_of(terms: Iterable[tuple[int, str]]) -> str:
    """A sum as Python writes it."""
    text = " + ".join(f"{factor} * {name}" for factor, name in terms)
    return text.replace("+ -", "- ").replace("1 * ", "")


def fraction(number: float) -> str:
    """A number as Python that gives it exactly: a small fraction if it is one."""
    near = Fraction(number).limit_denominator(1000)
    return str(near).replace("/", " / ") if float(near) == number else repr(number)


def in_ranges(chosen: Sequence[Value], values: Sequence[Value]) -> str:
    """Some of the values, with each run of neighbours written as "3 to 7"."""
    runs = [list(run) for is_chosen, run in itertools.groupby(values, chosen.__contains__) if is_chosen]
    parts = ([f"{run[0]!r} to {run[-1]!r}"] if len(run) > 2 else map(repr, run) for run in runs)
    return listed(itertools.chain.from_iterable(parts))
