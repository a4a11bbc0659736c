"""A layer's heads in terms of features, for `two_layers.py` and `normed.py`.

The layer's input at a position is a sum of features times their embeddings, `inputs`. The features in the range
`biased` add up to 1 at every position, so a bias is added to their rows.
"""

import numpy as np

from sortinterp.training.ppo.kernel.compiling import compiled
from sortinterp.training.ppo.kernel.memory import DeepNetwork, FoldedLayer, K, NormedNetwork, Q, V
from sortinterp.training.ppo.kernel.products import (
    Matrix,
    add_to_rows,
    clear_rows,
    multiply,
    multiply_transposed,
    scale_rows,
    sum_rows,
)

Net = DeepNetwork | NormedNetwork


@compiled
def fold_heads(net: Net, layer: np.int64, inputs: Matrix, biased: slice, folded: FoldedLayer) -> None:
    """Write each head's scores, and as the last of `folded.embeddings`, what it writes for each feature."""
    weights, heads, features = net.weights, len(folded.scores), len(inputs)
    for head in range(heads):
        own, qkv, start = layer * heads + head, folded.qkv[head], len(folded.embeddings) - (heads - head) * features
        for letter in range(3):
            multiply(qkv[letter], inputs, weights.w_qkv[own, letter], False)
        add_to_rows(qkv[Q][biased], weights.b_q[own])
        add_to_rows(qkv[V][biased], weights.b_v[own])
        scale_rows(qkv[Q], net.scale)
        multiply_transposed(folded.scores[head], qkv[Q], qkv[K], False)
        multiply(folded.embeddings[start : start + features], qkv[V], weights.w_o[own], False)


@compiled
def unfold_heads(
    net: Net,
    layer: np.int64,
    inputs: Matrix,
    input_grads: Matrix,
    biased: slice,
    folded: FoldedLayer,
    grads: FoldedLayer,
) -> None:
    """The chain rule through `fold_heads`. It adds to `input_grads`, and leaves `grads.scores` cleared."""
    weights, gradient, heads, features = net.weights, net.gradient, len(folded.scores), len(inputs)
    for head in range(heads):
        own, qkv, start = layer * heads + head, folded.qkv[head], len(folded.embeddings) - (heads - head) * features
        qkv_grads, written_grads = grads.qkv[head], grads.embeddings[start : start + features]
        score_grads = grads.scores[head]
        multiply(gradient.w_o[own], qkv[V].T, written_grads, False)
        multiply_transposed(qkv_grads[V], written_grads, weights.w_o[own], False)
        multiply(qkv_grads[Q], score_grads, qkv[K], False)
        multiply(qkv_grads[K], score_grads.T, qkv[Q], False)
        clear_rows(score_grads)
        scale_rows(qkv_grads[Q], net.scale)
        sum_rows(gradient.b_q[own], qkv_grads[Q][biased])
        sum_rows(gradient.b_v[own], qkv_grads[V][biased])
        for letter in range(3):
            multiply(gradient.w_qkv[own, letter], inputs.T, qkv_grads[letter], False)
            multiply_transposed(input_grads, qkv_grads[letter], weights.w_qkv[own, letter], True)
