"""Time a full layer-by-position patching grid against TransformerLens's loop, on one core.

Run: python benchmarks/patching.py
"""

import contextlib
import io
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformer_lens import HookedTransformer, patching

import sortinterp as si
from sortinterp.models.adapter import Adapter
from sortinterp.models.architecture import Architecture
from sortinterp.probes.hooks import untrained

SORTER = Architecture(
    3, 1, d_model=50, d_head=50, n_ctx=10, d_vocab=10, d_vocab_out=10, d_mlp=100, attention_dir="bidirectional"
)
REPEATS = 15


def ours(model: HookedTransformer, clean: np.ndarray, corrupted: np.ndarray) -> np.ndarray:
    return si.patch(model, clean, corrupted, metric="logit_diff", direction="denoising").value.to_numpy()


@torch.no_grad()
def theirs(model: HookedTransformer, clean: np.ndarray, corrupted: np.ndarray) -> np.ndarray:
    """The same grid, with gradients off and only the activations that it needs in the cache."""
    logits, cache = model.run_with_cache(torch.tensor(clean), names_filter=lambda name: name.endswith("resid_pre"))
    choice, rival = logits.argmax(-1, keepdim=True), model(torch.tensor(corrupted)).argmax(-1, keepdim=True)

    def logit_diff(patched: torch.Tensor) -> torch.Tensor:
        return (patched.gather(-1, choice) - patched.gather(-1, rival)).mean()

    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        return patching.get_act_patch_resid_pre(model, torch.tensor(corrupted), cache, logit_diff).numpy().ravel()


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    model = untrained(SORTER, Adapter.for_token_ids(SORTER), seed=0).model
    print("3 layers, d_model 50, length 10: 30 patches of resid_pre")
    print("pairs  sortinterp  TransformerLens  ratio")
    for pairs in (1, 8, 64):
        arguments = (model, *si.make_pairs(model, kind="random", samples=pairs))
        np.testing.assert_allclose(ours(*arguments), theirs(*arguments), atol=1e-4)
        times = [(seconds(ours, *arguments), seconds(theirs, *arguments)) for _ in range(REPEATS)]
        fast, slow = map(statistics.median, zip(*times, strict=True))
        print(f"{pairs:>5}  {fast * 1e3:>7.1f} ms  {slow * 1e3:>12.1f} ms  {slow / fast:>4.1f}x")


if __name__ == "__main__":
    main()
