import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from tests.probes.zoo import ZOO

MODELS = {"short": si.reference_agent(2), "long": si.reference_agent(12), "bos": ZOO["bos"]()[0]}


@given(st.sampled_from(list(MODELS)), st.sampled_from(["reversed", "swap", "random"]), st.integers(0, 99))
def test_pairs_are_seeded_readable_and_of_their_kind(name, kind, seed):
    model = MODELS[name]
    clean, corrupted = si.make_pairs(model, kind=kind, seed=seed)
    assert model.adapter.encode(corrupted).shape == model.adapter.encode(clean).shape
    assert np.array_equal(si.make_pairs(model, kind=kind, seed=seed).corrupted, corrupted)
    for first, second in zip(clean.tolist(), corrupted.tolist(), strict=True):
        changed = [place for place in range(len(first)) if first[place] != second[place]]
        assert second == first[::-1] if kind == "reversed" else changed
        if kind == "swap":
            assert (changed, sorted(first)) == ([changed[0], changed[0] + 1], sorted(second))


def test_an_agents_pairs_keep_the_numbers_given():
    (corrupted,) = si.make_pairs(si.reference_agent(3), (2.5, 10, -1), kind="random").corrupted.tolist()
    assert sorted(corrupted) == [-1, 2.5, 10]
    assert corrupted != [2.5, 10, -1]


def test_a_constant_input_has_no_swap():
    with pytest.raises(ValueError, match=r"no swap changes \['a', 'a'\]"):
        si.make_pairs(MODELS["bos"], ["a", "a"], kind="swap")
