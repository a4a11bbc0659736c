"""What the tests of the studies share."""

from sortinterp.papers import study_named
from sortinterp.sweeps.sweep import Resources, plan_grids


def planned(study, quick):
    """The path of each model that a study's sweeps train."""
    return {
        f"{name}/{run.name}.safetensors"
        for name, each in study_named(study).sweeps(quick).items()
        for run in plan_grids(each.kind, each.grids, Resources())
    }
