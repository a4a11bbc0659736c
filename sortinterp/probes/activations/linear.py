"""Linear probes: what can be read from the last position's residual stream."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.models.adapter import Adapter
from sortinterp.models.protocol import AdaptedModel, chunks
from sortinterp.probes.hooks import as_array, input_chunks, probed, run, untrained
from sortinterp.probes.inputs import draw_inputs, input_tokens, vocab_indices
from sortinterp.probes.patching.sites import find_site
from sortinterp.probes.tables import check_size, optional_ints

if TYPE_CHECKING:
    import pandas as pd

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


Tokens = Int[np.ndarray, "batch position"]
_SAMPLES = 5040
_FEWEST_INPUTS = 4


def linear_probe(
    model: Any,
    inputs: Any = None,
    *,
    site: str = "resid_post",
    layer: int | None = None,
    test_share: float = 0.25,
    seed: int = 0,
) -> pd.DataFrame:
    """Fit logistic regressions from the last position's activation to each pair's order and each position's token.

    Much can be read from a random model too, so each score stands beside that of an untrained model of the same shape.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        inputs: A batch, of which repeats are dropped. The default is every unsorted permutation for an agent up to
            length 7, and otherwise 5,040 seeded samples.
        site: The site to read. Any heads are put side by side.
        layer: The layer; the last unless given.
        test_share: The share of the inputs that is held out of the fit and scored.
        seed: The seed of the samples, the split and the untrained model.

    Returns:
        `target`, `position`, `other`, `accuracy`, `untrained_accuracy`, `chance` and `n_test`. The target `order` is
        whether the item at `position` is larger than the one at `other`; `token` is the item at `position`. `chance`
        is the accuracy of always giving the answer that was commonest in the fit.

    Example:
        >>> probes = si.linear_probe(si.reference_agent(length=5))
        >>> float(probes[probes.target == "order"].accuracy.min())
        1.0
    """
    import pandas as pd

    subject, seed = probed(model), checks.seed(seed)
    adapter, architecture = subject.adapter, subject.network.architecture
    place, last = find_site(architecture, site), architecture.n_layers - 1
    layer = checks.whole("layer", last if layer is None else layer, 0, last)
    tokens = _shuffled_inputs(subject, inputs, np.random.default_rng(seed))
    n_train = _training_rows(len(tokens), test_share)
    size = 8 * len(tokens) * (3 * architecture.d_model + 2 * tokens.shape[1] ** 2)
    check_size(f"probing {len(tokens):,} inputs", size, "Pass fewer inputs.")
    items = _value_ranks(adapter)[vocab_indices(adapter, tokens)].T
    left, right = np.triu_indices(len(items), k=1)
    classes = np.array([np.unique(row, return_inverse=True)[1] for row in items])
    groups = [group for group in ((items[left] > items[right]).astype(np.int64), classes) if len(group)]

    def accuracies(source: AdaptedModel) -> Float[np.ndarray, " target"]:
        name, parts = place.hook_name(layer), []
        for rows in input_chunks(source, tokens):
            parts.append(as_array(place.by_position(run(source, tokens[rows], [name])[1][name])[:, -1].flatten(1)))
        features = np.concatenate(parts)
        if not np.isfinite(features).all():
            raise ValueError(f"{name} holds NaN or infinity at the last position. Probe another site.")
        return np.concatenate([held_out_accuracy(features, group, n_train) for group in groups])

    return pd.DataFrame(
        {
            "target": ["order"] * len(left) + ["token"] * len(items),
            "position": [*left, *range(len(items))],
            "other": optional_ints([*right, *[None] * len(items)]),
            "accuracy": accuracies(subject),
            "untrained_accuracy": accuracies(untrained(architecture, adapter, seed)),
            "chance": [(row[n_train:] == np.bincount(row[:n_train]).argmax()).mean() for g in groups for row in g],
            "n_test": len(tokens) - n_train,
        }
    )


def _shuffled_inputs(model: AdaptedModel, inputs: Any, generator: np.random.Generator) -> Tokens:
    """Distinct inputs in random order, so that none is on both sides of a split."""
    adapter = model.adapter
    if inputs is not None or (adapter.ranked and adapter.distinct and math.factorial(adapter.max_length) <= _SAMPLES):
        tokens = input_tokens(model, inputs)
    else:
        tokens = adapter.tokens(draw_inputs(model, generator, _SAMPLES))
    return generator.permutation(np.unique(tokens, axis=0))


def _training_rows(count: int, test_share: Any) -> int:
    share = checks.real("test_share", test_share, 0, 0.9, above=True)
    if count < _FEWEST_INPUTS:
        raise ValueError(
            f"a linear probe needs at least {_FEWEST_INPUTS} distinct inputs to fit and to test on, but has {count}. "
            "Pass a larger batch, or use a longer model."
        )
    return count - int(np.clip(round(count * share), 1, count - 1))


def _value_ranks(adapter: Adapter) -> Int[np.ndarray, " vocab"]:
    """The rank of each value of the vocabulary; its place in the vocabulary, if the values cannot be compared."""
    try:
        return np.argsort(sorted(range(len(adapter.vocab)), key=adapter.vocab.__getitem__))
    except TypeError:
        return np.arange(len(adapter.vocab))
