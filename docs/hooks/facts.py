"""The numbers in the prose, from the shipped tables. `python docs/hooks/facts.py` writes them into the pages.

A page marks a number by its name in a comment, as in `117<!--short-->`. So it reads the same in a checkout and on the
site, and a test fails if it is not the tables'.
"""

import re
from pathlib import Path

import pandas as pd

import sortinterp as si
from sortinterp.papers.cells import accurate, where
from sortinterp.papers.compiled.design import PAPER_STEP, THRESHOLD, strength
from sortinterp.papers.extensions.design import recipe_agents
from sortinterp.papers.mechanisms import design
from sortinterp.papers.width.claims import Agents
from sortinterp.papers.width.design import WIDE_ABOVE
from sortinterp.papers.width.page import LITTLE_ORDER
from sortinterp.studies import statistics
from sortinterp.studies.claims import NOT_REPRODUCED, NOT_TESTED, REPRODUCED, SAME_DIRECTION

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = r"-?\d[\d.,]*%?"
MARKED = re.compile(rf"{NUMBER}(?: \({NUMBER} to {NUMBER}\))?<!--(\w+)-->")  # with its interval, if it has one
VERDICTS = REPRODUCED, SAME_DIRECTION, NOT_REPRODUCED, NOT_TESTED
Facts = dict[str, object]


def span(name: str, values: pd.Series, style: str = ".0f") -> Facts:
    return {f"least_{name}": f"{values.min():{style}}", f"most_{name}": f"{values.max():{style}}"}


def of_claims() -> Facts:
    found: Facts = {}
    for study in ("width", "compiled"):
        verdicts = si.results(study, table="claims").verdict
        found |= {f"{study}_{word.lower().replace(' ', '_')}": (verdicts == word).sum() for word in VERDICTS}
    return found


def of_width_differences() -> Facts:
    agents = Agents(runs := si.results("width"))
    six, eight = agents.of_length.values()
    middle = runs.d_model.between(6, WIDE_ABOVE)
    found: Facts = {}
    for name, group in {"middle": middle, "plateau": agents.plateau}.items():
        found |= {
            f"{score}_{name}_{length}": agents.mean(runs[score], group & agents.accurate & is_of_length).text(".0%")
            for score in ("order", "top1")
            for length, is_of_length in agents.of_length.items()
        }
        found[f"accuracy_{name}_8"] = agents.mean(runs.accuracy, group & eight & agents.long).text(".0%")
    wide, perfect = runs[eight & agents.wide], runs[six & (runs.accuracy == 1)]
    unordered, good = perfect[perfect.order < LITTLE_ORDER], accurate(runs)
    found |= span("unvoting", unordered.vote_order[unordered.vote_order < 0.9], ".0%")
    return found | {
        "wide_accurate": len(accurate(wide)),
        "wide_failing": (wide.accuracy < 0.6).sum(),
        "perfect": len(perfect),
        "unordered": len(unordered),
        "unordered_voting": (unordered.vote_order >= 0.9).sum(),
        "unordered_null": f"{unordered.vote_order_null.mean():.0%}",
        "r2_null": agents.top1_against_order("top1_null").r2.text(".2f"),
        "r2_accurate": statistics.fit(good.order, good.top1).r2.text(".2f"),
    }


def of_width_baselines() -> Facts:
    agents, found = Agents(runs := si.results("width")), {}
    for length, is_of_length in agents.of_length.items():
        good = runs[group := agents.accurate & is_of_length]
        means = good.filter(regex="_null$|accuracy_|donor_").mean()
        found |= {f"{name}_{length}": f"{mean:.0%}" for name, mean in means.items()}
        for score in ("top1", "top2"):
            lead = 100 * (runs[score] - runs[f"{score}_null"])
            found[f"{score}_lead_{length}"] = agents.mean(lead, group).text(".0f")
        found[f"accurate_{length}"] = len(good)
        found[f"falling_{length}"] = statistics.share(good.orientation < 0).text(".0%")
    for name, group in {"narrow": ~agents.wide, "wide": agents.wide}.items():
        for score in ("largest_gap", "largest_gap_null"):
            found[f"{name}_{score}"] = f"{runs[score][group].mean():.0%}"
        for length, is_of_length in agents.of_length.items():
            found[f"{name}_loops_{length}"] = agents.mean(1 - runs.sorted_share, group & is_of_length).text(".0%")
    return found | {"looping": (runs.n_loops > 0).sum(), "looping_one_pair": (runs.longest_loop == 2).sum()}


def of_compiled() -> Facts:
    runs, llc, cut, history = (si.results("compiled", table=name) for name in ("results", "llc", "low_rank", "history"))
    llc, cut = (
        llc[llc.reliable].groupby(["l1", "step"]).llc.mean(),
        cut.groupby(["l1", "rank"]).sequence_accuracy.mean(),
    )
    found: Facts = {}
    for l1, means in runs.groupby("l1").mean(numeric_only=True).iterrows():
        texts = {
            "right_300": f"{means.sequence_accuracy_300:.2%}",
            "right": f"{means.sequence_accuracy:.2%}",
            "residual_size": f"{means.residual_size:.2g}",
            "sparsity": f"{means.sparsity:.2f}",
            "llc": f"{llc[l1, PAPER_STEP]:.2g}",
            "last_llc": f"{llc[l1].iloc[-1]:.0f}",
        } | {f"rank_{rank}": f"{cut[l1, rank]:.0%}" for rank in (24, 40)}
        found |= {f"{name}_{strength(l1).replace('-', '')}": text for name, text in texts.items()}
    learnt = history[history.groupby(["l1", "seed"]).sequence_accuracy.cummax() >= THRESHOLD]
    lowest = learnt.groupby(["l1", "seed"]).sequence_accuracy.min()
    return found | {"learning": len(lowest), "relapsing": (lowest < 0.5).sum()}


def mechanisms(table: str) -> pd.DataFrame:
    return si.results("mechanisms", table=table)


def of_widths() -> Facts:
    agents = accurate(design.at_the_end(mechanisms("training")))
    is_wide = agents.d_model > WIDE_ABOVE
    narrow = agents[~is_wide].groupby(["length", "seed"]).mean(numeric_only=True).groupby("length").mean()
    found = {"widths_drawn": agents.d_model.nunique(), "least_width": agents.d_model.min()}
    for length in design.STEPS:
        is_of_length = agents.length == length
        found |= {f"wide_{length}": (is_of_length & is_wide).sum(), f"narrow_{length}": (is_of_length & ~is_wide).sum()}
    found["fewest_at_a_point"] = agents.groupby(["length", "d_model"]).size().min()
    found["untrained_vote_order"] = f"{narrow.vote_order_null.max():.0%}"
    return found | span("order", narrow.order, ".0%") | span("vote_order", narrow.vote_order, ".0%")


def of_descriptions() -> Facts:
    found: Facts = {}
    described = accurate(mechanisms("algorithms"))
    for teacher, agents in described.groupby("teacher"):
        counts = {"short": agents.is_short, "named": agents.is_named, "agreeing": agents.agreement >= 0.9}
        name = str(teacher).split()[0]
        found |= {name: len(agents)} | {f"{name}_{kind}": int(flags.sum()) for kind, flags in counts.items()}
    short = where(described, teacher="sparse reward", length=6)
    return found | {"narrow_named_6": int(short.is_named[short.d_model <= WIDE_ABOVE].sum())}


def of_choices() -> Facts:
    results = mechanisms("results")
    cells = (design.with_choice(results, name, design.PERFECT_CELL) for name in design.CHOICES)
    return span("perfect", pd.Series([agents.perfect.mean() for agents in cells]), ".0%")


def of_sorters() -> Facts:
    tested = design.sorting_well(mechanisms("sorters"))
    counting, distinct = where(tested, counts=1), "10 values, no repeats"
    return (
        {"one_pass": len(tested), "counting": len(counting), "ranking": int(tested.ranks.sum())}
        | span("dims", counting[(counting.vocab == 10) & (counting.cell != distinct)].dims)
        | span("dims_distinct", where(counting, cell=distinct).dims)
        | span("dims_100", where(counting, vocab=100).dims)
    )


def of_generating() -> Facts:
    tested = design.sorting_well(mechanisms("generating"))
    distinct, repeats = where(tested, unique=True), where(tested, unique=False)
    return {
        "distinct": len(distinct),
        "distinct_successor": distinct.successor.sum(),
        "repeats": len(repeats),
        "repeats_program": repeats.has_program.sum(),
    }


def of_gaps() -> Facts:
    tested = design.sorting_well(mechanisms("gaps"))
    small, mixed, uniform = (where(tested, cell=name) for name in design.WINDOWS)
    return {
        "gap_sorters": len(tested),
        "gap_successor": tested.successor.sum(),
        "splitting": tested.splits.sum(),
        "suppressing": tested.suppresses.sum(),
        "small_errors": f"{small.errors.mean():.0%}",
        "small_seen_errors": f"{small.seen_errors.mean():.0%}",
        "mixed_errors": f"{mixed.errors.mean():.2%}",
        "uniform_proved": (uniform.proved == 1).sum(),
    }


def of_extensions() -> Facts:
    agents, found = recipe_agents(si.results("extensions")), {}
    for length, cell in where(agents, d_model=32).groupby("length"):
        counts = {"faultless": cell.wrong == 0, "above": cell.accuracy > 0.999, "refuted": cell.refuted == 1}
        found |= {f"{name}_{length}": flags.sum() for name, flags in counts.items()}
    slim = accurate(where(agents, d_model=8))
    found |= {f"slim_top1_{length}": f"{cell.top1.mean():.0%}" for length, cell in slim.groupby("length")}
    for repair in si.results("extensions", table="repairs").itertuples():
        before = where(agents, path=repair.source).top1.item()
        found |= {f"unrepaired_{repair.length}": f"{before:.0%}", f"repaired_{repair.length}": f"{repair.top1:.0%}"}
    kept = si.results("extensions", table="compression").groupby(["method", "level"]).accuracy.mean()
    return found | {"slim": len(slim), "pruned": f"{kept['prune', 0.4]:.1%}", "quantised": f"{kept['quantize', 4]:.1%}"}


def facts() -> Facts:
    """Each number by its name."""
    parts = [of_claims, of_width_differences, of_width_baselines, of_compiled, of_extensions]
    parts += [of_widths, of_descriptions, of_choices, of_sorters, of_generating, of_gaps]
    named = [fact for part in parts for fact in part().items()]
    assert len(dict(named)) == len(named), "two numbers have one name"
    return dict(named)


def renewed(text: str, numbers: Facts) -> str:
    return MARKED.sub(lambda marked: f"{numbers[marked[1]]}<!--{marked[1]}-->", text)


if __name__ == "__main__":
    numbers = facts()
    for page in PAGES:
        page.write_text(renewed(page.read_text(encoding="utf-8"), numbers), encoding="utf-8", newline="\n")
