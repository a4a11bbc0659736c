"""The arithmetic of a comparison: CKA, the overlap of attention, and linear read-outs in closed form."""

import numpy as np
from jaxtyping import Float, Int

Features = Float[np.ndarray, "row feature"]
Patterns = Float[np.ndarray, "input row source"]

_NOISE = 1e-5  # directions smaller than this, beside the size of the features, are float32's rounding
_RIDGE = 1e-4  # on whitened features
_LEAST_MASS = 0.25  # a row with less of its attention on the items attends to BOS, and the rest is leakage


def centred_for_cka(features: Features) -> Features:
    """Features whose `linear_cka` with themselves is 1; all NaN if they never vary."""
    centred = features - features.mean(axis=0, dtype=np.float64)
    size = np.linalg.norm(centred.T @ centred)
    varies = size > _NOISE**2 * np.square(features, dtype=np.float64).sum()
    return centred / np.sqrt(size) if varies else np.full(features.shape, np.nan)


def linear_cka(first: Features, second: Features) -> float:
    """Linear centred kernel alignment (Kornblith et al., 2019) of two results of `centred_for_cka`."""
    return float(np.minimum(np.square(first.T @ second).sum(), 1))


def over_items(patterns: Patterns) -> Float[np.ndarray, "input row choice"]:
    """Attention to the items, BOS left out, as distributions. The last choice is "no item": a row that is on BOS."""
    mass = patterns.sum(axis=-1, keepdims=True)
    on_items = mass >= _LEAST_MASS
    return np.concatenate([np.where(on_items, patterns / np.maximum(mass, _LEAST_MASS), 0), ~on_items], axis=-1)


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The mean share of attention that two rows have in common: 1 less their total variation distance."""
    return float(np.minimum(first, second).sum(axis=-1).mean(dtype=np.float64).clip(0, 1))


class Reader:
    """Linear read-outs of one set of features: fitted on the first `n_train` rows, and scored on the rest."""

    def __init__(self, features: Features, n_train: int) -> None:
        centred = features - features[:n_train].mean(axis=0, dtype=np.float64)
        variances, directions = np.linalg.eigh(centred[:n_train].T @ centred[:n_train] / n_train)
        real = variances > _NOISE**2 * np.square(features[:n_train], dtype=np.float64).sum(axis=1).mean()
        whitened = centred @ (directions[:, real] / np.sqrt(variances[real]))
        self._train, self._test = whitened[:n_train], whitened[n_train:]

    def accuracy(self, classes: Int[np.ndarray, " row"]) -> float:
        """Of linear discriminant analysis. Unlike least squares, it finds many classes along one direction."""
        n_train, width = self._train.shape
        seen, counts = np.unique(classes[:n_train], return_counts=True)
        means = (classes[:n_train] == seen[:, None]) @ self._train / counts[:, None]
        within = (1 + _RIDGE) * np.eye(width) - (means.T * counts) @ means / n_train
        weights = np.linalg.solve(within, means.T)
        scores = self._test @ weights - np.einsum("cf,fc->c", means, weights) / 2 + np.log(counts)
        return float((seen[scores.argmax(axis=1)] == classes[n_train:]).mean())

    def r2(self, numbers: Float[np.ndarray, " row"]) -> float:
        """Of least squares: the share that it removes of the squared error of always answering the mean."""
        n_train = len(self._train)
        centred = numbers - numbers[:n_train].mean()
        errors = self._test @ (self._train.T @ centred[:n_train] / n_train) - centred[n_train:]
        total = np.square(centred[n_train:]).sum()
        return float(1 - np.square(errors).sum() / total) if total > 0 else np.nan


def commonest_share(classes: Int[np.ndarray, " row"], n_train: int) -> float:
    """The held-out accuracy of always answering the class that was commonest in the fit."""
    return float((classes[n_train:] == np.bincount(classes[:n_train]).argmax()).mean())
