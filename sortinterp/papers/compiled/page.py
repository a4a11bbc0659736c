"""The report of the compiled-vs-trained study, with the paper's seven figures and its table."""

from __future__ import annotations

import pandas as pd

import sortinterp as si
from sortinterp.papers.compiled import figures
from sortinterp.papers.compiled.design import EARLY_STEP, PAPER_INPUTS, PAPER_STEP, SPARSE_L1, THRESHOLD, strength
from sortinterp.papers.compiled.measures import compiled_sort, first_seed, patch_from
from sortinterp.papers.page import add_claims, add_provenance, opening
from sortinterp.papers.study import Reproduction
from sortinterp.views.core.arguments import spelled
from sortinterp.views.core.pages import Page

_TITLE = "Does an L1 penalty make a trained sorter as sparse as a compiled one?"
_TERMS = (
    "The paper's Methods give the penalty as 1e-6 and 1e-5 and its Results as 1e-4 and 1e-3. A claim that names no "
    f"penalty is judged on the sorters without one, at step {PAPER_STEP}, where the paper stops. The LLC, or local "
    "learning coefficient, estimates a model's complexity from how fast the loss rises around its weights. The logit "
    "lens reads the output off the residual stream after each stage. Patching puts one activation from another "
    "input into a run, and the KL divergence says how far the output then moves."
)

_FEW_SEEDS = (
    "With so few seeds a bootstrap interval is little more than their range, and is narrower than a true 95% "
    "interval. Read a difference that only just excludes zero as weak evidence."
)
_BENCHMARKS = {
    "loss": "Cross-entropy",
    "all_ascending": "Outputs that ascend",
    "contains_all_inputs": "Outputs that contain all inputs",
    "sequence_accuracy": "Outputs that are right",
}
_PAPER_OUTPUTS = {
    "sorted": "0 1 2 3 4 5 6 7 8 9",
    "reversed": "0 2 2 3 4 5 6 8 8 9",
    "all ones": "1 1 1 1 1 1 1 1 1 1",
    "all nines": "9 9 9 9 9 9 9 9 9 9",
    "scrambled": "0 1 2 2 5 6 7 8 9 9",
}


def page(done: Reproduction) -> Page:
    """The compiled-vs-trained study's report."""
    sorter, compiled = first_seed(done), compiled_sort()
    figure = figures.residual_stream(done.tables["history"], done.tables["compiled"].sparsity.mean())
    report = opening(done, _TITLE, _answer(done), figure).note(_FEW_SEEDS)
    add_claims(report, done, _TERMS)
    _training(report, done)
    _sparsity(report, done)
    _compiled(report, compiled)
    _mechanism(report, done, sorter)
    _early(report, done, sorter)
    _beyond(report, done, sorter, compiled)
    return add_provenance(report, done)


def _answer(done: Reproduction) -> list[str]:
    """How sparse and how small the penalty makes the stream, and at which strengths the sorters do not learn."""
    runs, compiled = done.results, done.tables["compiled"].sparsity.mean()
    means = runs.groupby("l1")[["sequence_accuracy", "sparsity", "residual_size"]].mean()
    plain, sparse, failing = means.loc[0], means.loc[SPARSE_L1], means[means.sequence_accuracy < 0.5]
    verdict = "Not in this run." if runs.sparsity.max() < compiled else "For some sorters, yes."
    answer = (
        f"{verdict} After {runs.steps.max():,} steps, a penalty of {strength(SPARSE_L1)} takes the sparsity of the "
        f"residual stream from {plain.sparsity:.2f} to {sparse.sparsity:.2f}, against {compiled:.2f} for the compiled "
        f"sort. It divides the stream's size by {plain.residual_size / sparse.residual_size:,.0f}, and the sorters get "
        f"{sparse.sequence_accuracy:.1%} of inputs right, against {plain.sequence_accuracy:.1%} without it."
    )
    if len(failing):
        strengths = " and ".join(map(strength, failing.index))
        answer += f" At {strengths} they get {failing.sequence_accuracy.mean():.0%} right."
    return [
        answer,
        f"This repeats “Interpreting Transformers on a Sorting Task” with {len(runs)} sorters: three-layer "
        "transformers trained to output ten digits in sorted order. The residual stream is the vector at each position "
        "that every layer adds to, and the L1 penalty adds its absolute values to the loss. Sparsity is Hoyer's "
        "measure, which ignores scale: about 0.2 for Gaussian noise, and 1 for a one-hot vector. The compiled sort is "
        "a program in the language RASP, turned into weights with no training.",
    ]


def _training(report: Page, done: Reproduction) -> None:
    history, llc = done.tables["history"], done.tables["llc"]
    right = history.groupby(["l1", "seed"]).sequence_accuracy
    learnt = (right.max() >= THRESHOLD).sum()
    relapsed = history[(right.cummax() >= THRESHOLD) & (history.sequence_accuracy < 0.5)]
    report.section("Training").paragraph(
        f"The paper names no gradient clipping, so there is none. Of the {learnt} runs that get {THRESHOLD:.0%} of "
        f"outputs right, {len(relapsed.groupby(['l1', 'seed']))} later fall below 50% for a time. A "
        "benchmark is a property of a whole output: it ascends, it contains all of the inputs, or it is right."
    )
    report.view(figures.history_panels(history, "Loss and benchmarks", _BENCHMARKS, 2), "Figure 1, first part.")
    settings = llc.iloc[0]
    report.view(
        figures.llc_panels(llc),
        f"Figure 1, second part. The LLC of the cross-entropy, from {settings.chains} chains of {settings.draws} draws "
        f"after {settings.burn_in} steps of burn-in, at nβ {settings.nbeta:g}, localization {settings.localization:g} "
        f"and step size {settings.step_size:g}. {(~llc.reliable).sum()} of {len(llc)} estimates are unreliable. "
        "The estimate is not invariant to a rescaling of the weights, and the penalty causes one.",
    )
    milestones = done.tables["milestones"].sort_values("seed")
    steps = [_each_seed(milestones, column) for column in ("first_met", "stays_met")]
    table = (
        (steps[0] + " (" + steps[1] + ")")
        .where(steps[0].str.contains(r"\d"), "never")
        .unstack()
        .rename(index=lambda l1: strength(l1).replace("-", "\N{NON-BREAKING HYPHEN}"))
        .rename_axis("L1")
    )
    report.table(
        table.rename(columns=lambda name: name.replace("_", " ").capitalize()),
        f"The step at which each benchmark first reaches {THRESHOLD:.0%}, for each seed; in brackets, the step from "
        "which it stays there.",
    )


def _each_seed(milestones: pd.DataFrame, column: str) -> pd.Series:
    words = milestones[column].map(lambda step: "never" if pd.isna(step) else f"{step:.0f}")
    return words.groupby([milestones.l1, milestones.benchmark]).agg(", ".join)


def _sparsity(report: Page, done: Reproduction) -> None:
    report.section("Sparse, or only small?").paragraph(
        "A model without a norm can meet the penalty by shrinking its residual stream and growing the weights that "
        "read it. The figure at the top shows both size and sparsity."
    )
    words = {"sequence_accuracy": "Right", "unique_accuracy": "Right, no repeats"} | figures.RESIDUAL
    shares = dict.fromkeys(["Right", "Right, no repeats"], ".2%")
    for step, suffix in {done.results.steps.max(): "", PAPER_STEP: f"_{PAPER_STEP}"}.items():
        means = (
            done.results.groupby("l1")[[name + suffix for name in words]].mean().set_axis(list(words.values()), axis=1)
        )
        report.table(
            means.rename(index=strength).rename_axis("L1"), f"Means over seeds at step {step:,}.", formats=shares
        )


def _compiled(report: Page, compiled: si.rasp.CompiledModel) -> None:
    scrambled = PAPER_INPUTS["scrambled"]
    report.section("The compiled sort").paragraph(
        "This is sortinterp's own compiled sort, which is exact on repeats too. It is not Tracr's, so its layers and "
        "dimensions differ from those in the paper."
    )
    report.view(si.views.residual_stream(compiled, scrambled), "Figure 2. Its residual stream, stage by stage.")
    report.view(si.views.mlp_activations(compiled, scrambled, layer=0), "Figure 3. Its first MLP.")


def _mechanism(report: Page, done: Reproduction, model: si.Sorter) -> None:
    layers = done.tables["layers"]
    accuracy = model.history.sequence_accuracy.iloc[-1]
    report.section("Inside a trained sorter").paragraph(
        f"Figures of a single model show seed {model.training.seed} without a penalty, at the end of its training. At "
        f"step {model.training.steps:,} it gets {accuracy:.1%} of held-out inputs right."
    )
    report.view(si.views.attention_matrix(model, PAPER_INPUTS["scrambled"]), "Figure 4. Attention in each layer.")
    words = f"Attention entropy at step {PAPER_STEP}", "layer", "share of uniform attention's entropy"
    report.view(figures.means_by_strength(layers[layers.step == PAPER_STEP], "layer", "uniformity", *words))
    effects = {
        name: patch_from(model, name, site=["resid_pre", "resid_mid", "resid_post"])
        for name in ("reversed", "all ones", "all nines", "scrambled")
    }
    report.view(
        figures.patching_panels(effects),
        "Figure 5. An MLP acts on each position alone, so its row repeats the one above. The reversed input has the "
        "same answer as the sorted one, so a small effect there does not show that a stage is unused.",
    )
    report.view(_lenses(model), "Figure 6.")


def _lenses(model: si.Sorter) -> si.views.Figure:
    tables = {f"{name}: {spelled(sequence)}": si.logit_lens(model, sequence) for name, sequence in PAPER_INPUTS.items()}
    return figures.lens_panels(tables, f"The logit lens at step {model.training.steps:,}")


def _early(report: Page, done: Reproduction, sorter: si.Sorter) -> None:
    early = done.tables["early"].query("l1 == 0")
    marked = early.assign(output=early.output + early.correct.map({True: " ✓", False: ""}))
    ours = marked.pivot(index="input", columns="seed", values="output").add_prefix("Seed ")
    given = pd.DataFrame(
        {"Input": {name: spelled(each) for name, each in PAPER_INPUTS.items()}, "Paper": _PAPER_OUTPUTS}
    )
    report.section(f"Step {EARLY_STEP}")
    report.table(
        given.join(ours), f"Table 1. Outputs at step {EARLY_STEP}, without a penalty. ✓ marks ours that are right."
    )
    report.view(_lenses(sorter.snapshots[EARLY_STEP]), "Figure 7.")


def _beyond(report: Page, done: Reproduction, sorter: si.Sorter, compiled: si.rasp.CompiledModel) -> None:
    at_the_end = f"at step {sorter.training.steps:,}"
    report.section("Compiled beside trained")
    comparison = si.compare(compiled, sorter, samples=1000, names=["compiled", "trained"])
    caption = (
        f"The compiled sort and the sorter {at_the_end}. A linear read-out that fails does not show that the sorter "
        "lacks a quantity: it may hold it in another form, or at other positions. To test by intervention which "
        "algorithm it runs, use the command sortinterp explain."
    )
    report.view(si.views.comparison(comparison), caption)
    report.section("What the paper left out")
    report.view(
        si.views.circuits(si.circuits(sorter)),
        f"The first layer's attention scores (QK) and direct effects on the output (OV), {at_the_end}. They leave "
        "out the MLPs and the later layers.",
    )
    words = f"Accuracy at low rank, {at_the_end}", "rank of each weight matrix", "share of outputs that are right"
    report.view(figures.means_by_strength(done.tables["low_rank"], "rank", "sequence_accuracy", *words))
