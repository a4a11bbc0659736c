"""An estimate of the local learning coefficient, and the checks by which it judges itself."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from sortinterp import checks
from sortinterp.result import Result, number

DISAGREEMENT = 0.2  # the most that the standard error over chains may be, as a share of the estimate
DRIFT = 0.4  # the most that the trace may clearly rise or fall over the draws, as a share of the estimate
_BLOCKS = 8  # neighbouring draws are alike, so the trend is fitted to the means of this many blocks
_CLEAR = 3.7  # Student's t at 1%, two-sided, for a line through that many points
MAX_TRACE = 2**27


@dataclass(frozen=True)
class SGLDSettings:
    """The sampler's settings, checked. `estimate_llc` describes them."""

    nbeta: float
    localization: float
    step_size: float
    chains: int
    burn_in: int
    draws: int
    seed: int

    def __post_init__(self) -> None:
        checked = {
            "nbeta": checks.real("nbeta", self.nbeta, 0, above=True),
            "localization": checks.real("localization", self.localization, 0),
            "step_size": checks.real("step_size", self.step_size, 0, above=True),
            "chains": checks.whole("chains", self.chains, 1),
            "burn_in": checks.whole("burn_in", self.burn_in),
            "draws": checks.whole("draws", self.draws, 1),
            "seed": checks.seed(self.seed),
        }
        vars(self).update(checked)  # the class is frozen
        checks.whole("chains x (burn_in + draws)", self.chains * self.steps, 1, MAX_TRACE)

    @property
    def steps(self) -> int:
        return self.burn_in + self.draws


@dataclass(frozen=True, eq=False, repr=False)
class LLCEstimate(Result):
    """A local learning coefficient. Read it as a complexity only if `warnings` is empty.

    Attributes:
        traces: Each chain's loss at each step, burn-in included. NaN follows a divergence.
        baseline: The loss of the model itself, on each step's batch.
        settings: The sampler's settings.
        loss: The loss, in words.
        n_parameters: The number of weights sampled. A true coefficient is at most half of it.
        part: The part of the model that was sampled, in words; None for the whole model.
    """

    traces: Float[np.ndarray, "chain step"]
    baseline: Float[np.ndarray, " step"]
    settings: SGLDSettings
    loss: str
    n_parameters: int
    part: str | None = None

    @property
    def excess(self) -> Float[np.ndarray, "chain step"]:
        """The traces in the estimate's units: `nbeta` x (loss - baseline)."""
        return self.settings.nbeta * (self.traces - self.baseline)

    @property
    def per_chain(self) -> Float[np.ndarray, " chain"]:
        """Each chain's own estimate: the mean of its `excess` after the burn-in."""
        return self.excess[:, self.settings.burn_in :].mean(axis=1)

    @property
    def mean(self) -> float:
        """The estimate; NaN if a chain diverged."""
        return float(self.per_chain.mean())

    @property
    def std(self) -> float:
        """The standard deviation between chains; NaN for one chain."""
        return float(self.per_chain.std(ddof=1)) if self.settings.chains > 1 else math.nan

    @property
    def warnings(self) -> list[str]:
        """Each reason to distrust the estimate. One starts with `diverged`, `negative`, `drifting` or `chains`."""
        if divergence := self._divergence():
            return [f"diverged: {divergence}. Lower step_size, or raise localization."]
        return [warning for warning in (self._negative(), self._drift(), self._disagreement()) if warning]

    @property
    def reliable(self) -> bool:
        """Whether there is no warning."""
        return not self.warnings

    def _divergence(self) -> str | None:
        if (broken := np.isnan(self.traces).any(axis=0)).any():
            return f"a chain was no longer finite by step {broken.argmax():,}"
        if self.mean > self.n_parameters:
            return f"the estimate is over twice the most that {self.n_parameters:,} parameters allow"
        return None

    def _negative(self) -> str | None:
        if self.mean >= 0:
            return None
        return "negative: the chains found a lower loss, so the model is not at a minimum, as the estimate assumes."

    def _drift(self) -> str | None:
        trace = self.excess[:, self.settings.burn_in :].mean(axis=0)
        if len(trace) < _BLOCKS:
            return f"drifting cannot be ruled out with fewer than {_BLOCKS} draws. Raise draws."
        means = np.array([block.mean() for block in np.array_split(trace, _BLOCKS)])
        times = (np.arange(_BLOCKS) + 0.5) / _BLOCKS - 0.5
        change = times @ means / (times @ times)
        error = math.sqrt(((means - means.mean() - change * times) ** 2).sum() / (_BLOCKS - 2) / (times @ times))
        if abs(change) <= max(DRIFT * abs(self.mean), _CLEAR * error):
            return None
        return f"drifting: the trace still moves by {change:+.3g} over the draws. Raise burn_in or step_size."

    def _disagreement(self) -> str | None:
        if not self.std / math.sqrt(self.settings.chains) > DISAGREEMENT * abs(self.mean):
            return None
        low, high = self.per_chain.min(), self.per_chain.max()
        return f"chains disagree: their estimates run from {low:.3g} to {high:.3g}. Raise draws or chains."

    def to_dict(self) -> dict[str, Any]:
        """The estimate, its verdict and its settings, as one row of a table."""
        verdict = {"llc": self.mean, "std": self.std, "reliable": self.reliable, "warnings": " ".join(self.warnings)}
        return verdict | dataclasses.asdict(self.settings)

    def to_frame(self) -> pd.DataFrame:
        """A row for each `chain` and `step`, with `burn_in`, `loss`, `baseline` and `excess`."""
        chain, step = np.indices(self.traces.shape).reshape(2, -1)
        labels = {"chain": chain, "step": step, "burn_in": step < self.settings.burn_in}
        numbers = {"loss": self.traces.ravel(), "baseline": self.baseline[step], "excess": self.excess.ravel()}
        return pd.DataFrame(labels | numbers)

    def _sentences(self) -> list[str]:
        spread = "" if math.isnan(self.std) else f" (std {number(self.std)} over {self.settings.chains} chains)"
        verdict = "" if self.reliable else ", UNRELIABLE"
        sampled = [f"Sampled: {self.part} ({self.n_parameters:,} weights)."] if self.part else []
        estimate = f"Local learning coefficient (LLC): {number(self.mean)}{spread}{verdict}."
        return [estimate, f"Loss: {self.loss}.", *sampled, *self.warnings]
