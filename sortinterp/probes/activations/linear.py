"""Linear probes: what can be read from the last position's residual stream."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.models.adapter import Adapter
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.agents.controls import untrained
from sortinterp.probes.hooks import as_array, input_chunks, probed, run
from sortinterp.probes.inputs import encoded, random_indices, vocab_indices
from sortinterp.probes.logistic import held_out_accuracy
from sortinterp.probes.patching.sites import find_site
from sortinterp.probes.tables import check_size, optional_ints

if TYPE_CHECKING:
    import pandas as pd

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
    tokens = _shuffled_inputs(adapter, inputs, np.random.default_rng(seed))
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


def _shuffled_inputs(adapter: Adapter, inputs: Any, generator: np.random.Generator) -> Tokens:
    """Distinct inputs in random order, so that none is on both sides of a split."""
    if inputs is not None or (adapter.ranked and math.factorial(adapter.max_length) <= _SAMPLES):
        tokens = encoded(adapter, inputs)
    else:
        tokens = adapter.tokens(random_indices(adapter, generator, _SAMPLES))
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
