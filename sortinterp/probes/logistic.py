"""Multinomial logistic regression, for many targets on the same features."""

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.protocol import chunks

_NOISE = 1e-5  # directions smaller than this, beside the size of the features, are float32's rounding
_PENALTY = 0.01  # on half the squared weights, beside the summed log loss; it keeps separable fits finite
_ITERATIONS = 200


def held_out_accuracy(
    features: Float[np.ndarray, "batch feature"], targets: Int[np.ndarray, "target batch"], n_train: int
) -> Float[np.ndarray, " target"]:
    """Fit a classifier of each target on the first `n_train` rows, and score it on the rest."""
    inputs, classes = _whitened(features, n_train), int(targets.max()) + 1
    accuracies = []
    for block in chunks(len(targets), classes * len(features), budget=2**19):
        weights = _fit(inputs[:, :n_train], targets[block, :n_train], classes)
        predicted = (weights @ inputs[:, n_train:]).argmax(axis=1)
        accuracies.append((predicted == targets[block, n_train:]).mean(axis=1))
    return np.concatenate(accuracies)


def _whitened(features: Float[np.ndarray, "batch feature"], n_train: int) -> Float[np.ndarray, "direction batch"]:
    """Features with unit covariance on the training rows, and a constant. No linear map of them changes the fit."""
    train = features[:n_train]
    centred = features - train.mean(axis=0)
    variances, directions = np.linalg.eigh(centred[:n_train].T @ centred[:n_train] / n_train)
    real = variances > _NOISE**2 * np.square(train).sum(axis=1).mean()
    return np.vstack([(directions[:, real] / np.sqrt(variances[real])).T @ centred.T, np.ones(len(features))])


def _fit(
    inputs: Float[np.ndarray, "direction batch"], targets: Int[np.ndarray, "target batch"], classes: int
) -> Float[np.ndarray, "target classes direction"]:
    from scipy.optimize import minimize

    inputs, count = np.ascontiguousarray(inputs), inputs.shape[1]
    shape = (len(targets), classes, len(inputs))
    observed = ((targets[:, None] == np.arange(classes)[:, None]) @ inputs.T).ravel()

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (flat.reshape(-1, len(inputs)) @ inputs).reshape(len(targets), classes, count)
        top = logits.max(axis=1, keepdims=True)
        odds = np.exp(logits - top)
        total = odds.sum(axis=1, keepdims=True)
        expected = ((odds / total).reshape(-1, count) @ inputs.T).ravel()
        loss = (top + np.log(total)).sum() - flat @ observed + _PENALTY * flat @ flat / 2
        return loss / count, (expected - observed + _PENALTY * flat) / count

    options = {"maxiter": _ITERATIONS}
    fitted = minimize(loss_and_gradient, np.zeros(len(observed)), jac=True, method="L-BFGS-B", options=options)
    return fitted.x.reshape(shape)
