"""The package's public interface as data. At a release, record it with

python tests/public_api.py > tests/fixtures/public_api/VERSION.json
"""

import inspect
import json
import re
import warnings

import gymnasium
import pandas as pd
import typer.main

import sortinterp as si
from sortinterp.cli import app
from sortinterp.studies import statistics

ENVIRONMENT = "sortinterp/AdjacentSwap-v0"
STATISTICS = ("Estimate", "Fit", "difference", "fit", "levels_off", "mean", "plateau_slope", "share", "summary")


# These have no underscore because other modules use them. No page documents them, so no promise covers them.
INTERNAL = re.compile(
    r"\.(adapter|network|policy|source|to_file|from_file|on_device|output_logits|changed|__repr__)$"
    r"|^sorter\.task\.(?!length|vocab|unique|held_out)|^compiled\.adapter(?!\.vocab$)|^agent\.training\.(state|until|__)"
)
NEVER_BUILT_BY_HAND = ("si.Agent", "si.Sorter", "si.rasp.CompiledModel")


def describe():
    """A flat dict from each public name to its parameters, its flag's type, or None if it only has to exist."""
    names = {}
    for prefix, package in {"si": si, "si.views": si.views, "si.rasp": si.rasp}.items():
        for name in package.__all__:
            names |= _export(f"{prefix}.{name}", getattr(package, name))
    for name in STATISTICS:
        names |= _export(f"statistics.{name}", getattr(statistics, name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # these tiny runs are for their fields alone
        for call, result in _results().items():
            names |= _fields(call, result)
    environment = type(gymnasium.make(ENVIRONMENT).unwrapped)
    names |= _export(ENVIRONMENT, environment) | _commands() | dict.fromkeys(NEVER_BUILT_BY_HAND)
    return {name: value for name, value in names.items() if not INTERNAL.search(name)}


def parameters(function):
    """Such as `["x", "y=", "*", "z=", "**more"]`, where `=` marks a default."""
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else None)
        for each in signature.parameters.values()
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return text[1:-1].replace("=None", "=").replace(",", " ").split()


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("sortinterp")


def _export(path, value):
    if not inspect.isclass(value):
        return {path: parameters(value) if inspect.isfunction(value) else None}
    bases = [base for base in value.__mro__[1:-1] if not _is_ours(base) or _is_exported(base)]
    names = {f"{path} is a {base.__name__}": None for base in bases if base.__name__ not in ("Generic", "ABC")}
    return names | {path: parameters(value) if _is_ours(value.__init__) else None} | _members(path, value)


def _is_exported(kind):
    return any(kind.__name__ in package.__all__ for package in (si, si.views, si.rasp))


def _members(path, kind):
    """The attributes, methods and operators that our own classes give to `kind`."""
    names = {}
    for base in filter(_is_ours, kind.__mro__):
        for name in [*vars(base), *vars(base).get("__annotations__", ())]:
            member = getattr(kind, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            is_operator = name.startswith("__") and is_method and _is_ours(member)
            if is_operator and name not in ("__init__", "__post_init__", "__setattr__", "__delattr__", "__replace__"):
                names[f"{path}.{name}"] = parameters(member) if name == "__call__" else None
            elif not name.startswith("_"):
                names[f"{path}.{name}"] = parameters(member) if is_method else None
    return names


def _fields(path, result):
    if isinstance(result, pd.DataFrame | dict):
        return {f"{path}[{column!r}]": None for column in result}
    names = _members(path, type(result))
    names |= {f"{path}.{name}": None for name in getattr(result, "__dict__", ()) if not name.startswith("_")}
    if isinstance(result, tuple):
        names[f"{path} unpacks as {', '.join(result._fields)}"] = None
    for name, value in getattr(result, "__dict__", {}).items():
        if isinstance(value, pd.DataFrame) and not name.startswith("_"):
            names |= _fields(f"{path}.{name}", value)
    return names | (_fields(f"{path}.to_dict()", result.to_dict()) if hasattr(result, "to_dict") else {})


def _results():
    """What the calls return, so that a class may move or change its name as long as its fields stay."""
    agent, sorter = si.load("agent-narrow"), si.load("sorter-step50")
    clean, corrupted, digits = [3, 1, 2, 6, 5, 4], [1, 2, 4, 3, 5, 6], [[8, 3, 8, 8, 6, 0, 0, 5, 9, 2]]
    tables = {
        "width": ["results", "claims"],
        "compiled": ["results", "history", "milestones", "layers", "lens", "early", "low_rank", "compiled", "llc"],
        "extensions": ["results", "teachers", "compression", "answers", "repairs"],
    }
    compiled = si.rasp.compile(si.rasp.reverse(), vocab=range(2), max_length=2)
    outcome = inspect.signature(si.reproduce, eval_str=True).return_annotation  # a study is too long to run here
    return {
        "agent": agent,
        "agent.history": agent.history,
        "agent.training": agent.training,
        "agent.sort()": agent.sort(clean),
        "sorter": sorter,
        "sorter.history": sorter.history,
        "sorter.milestones()": sorter.milestones(),
        "sorter.task": sorter.task,
        "compiled": compiled,
        "compiled.adapter": compiled.adapter,
        "ablate()": si.ablate(agent, clean),
        "ablate_heads()": si.ablate_heads(agent),
        "attention_entropy()": si.attention_entropy(agent, clean),
        "causal_tests()": si.causal_tests(agent, [clean, corrupted]),
        "certify()": si.certify(agent),
        "circuits()": si.circuits(agent),
        "compare()": si.compare(agent, agent, samples=64),
        "estimate_llc()": si.estimate_llc(agent, chains=2, draws=8, burn_in=2, progress=False),
        "evaluate(agent)": si.evaluate(agent),
        "evaluate(sorter)": si.evaluate(sorter, digits),
        "evaluate_inputs()": si.evaluate_inputs(agent),
        "failures()": si.failures(agent),
        "logit_attribution()": si.logit_attribution(agent, clean),
        "logit_lens()": si.logit_lens(agent, clean),
        "low_rank()": si.low_rank(sorter, digits, ranks=[2]),
        "make_pairs()": si.make_pairs(agent),
        "patch()": si.patch(agent, clean, corrupted),
        "pretrained()": si.pretrained(),
        "reproduce()": outcome(folder=None, tables={}, claims=None, provenance={}),
        "residual_sparsity()": si.residual_sparsity(agent, clean),
        **{f"results({study}, {name})": si.results(study, table=name) for study in tables for name in tables[study]},
    }


def _commands():
    root = typer.main.get_command(app)
    names = {}
    for path, command in {"sortinterp": root, **{f"sortinterp {n}": c for n, c in root.commands.items()}}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each.param_type_name == "option"]
        required = [f"required_{each.name}" for each in options if each.required]
        names[path] = [f"argument{index}{'=' * (not each.required)}" for index, each in enumerate(arguments)]
        names[path] += ["*", *required] * bool(required)
        for each in options:
            for flag in (*each.opts, *each.secondary_opts):
                names[f"{path} {flag}"] = "a switch" if each.is_flag else "an option with a value"
    return names


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(describe().items())]
    print("{\n" + ",\n".join(lines) + "\n}")
