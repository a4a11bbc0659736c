import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sortinterp as si
from sortinterp.tasks.inputs import are_permutations
from sortinterp.tasks.permutations import descents, inversions, lexicographic_index, permutation_chunks, swapped


@pytest.mark.parametrize("length", [2, 3, 6])
def test_the_listing_is_that_of_itertools_less_the_sorted_one(length):
    expected = [list(each) for each in itertools.permutations(range(length))][1:]
    assert si.permutations(length).tolist() == expected
    assert np.concatenate(list(permutation_chunks(length, tail=3))).tolist() == expected
    assert lexicographic_index(np.array(expected)).tolist() == list(range(1, len(expected) + 1))


def test_samples_are_seeded_and_uniform_among_the_unsorted():
    samples = si.permutations(3, samples=5000, seed=1)
    np.testing.assert_array_equal(samples, si.permutations(3, samples=5000, seed=1))
    counts = np.bincount(lexicographic_index(samples))
    assert counts[0] == 0
    assert stats.chisquare(counts[1:]).pvalue > 1e-3


def test_too_long_a_listing_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"39,916,799.*samples="):
        si.permutations(11)


@given(st.permutations(range(7)), st.integers(0, 5))
def test_a_correct_swap_removes_exactly_one_inversion(items, action):
    tokens = np.array([items])
    assert inversions(tokens)[0] == sum(a > b for a, b in itertools.combinations(items, 2))
    change = inversions(swapped(tokens, np.array([action]), np.array([action + 1]))) - inversions(tokens)
    assert change[0] == (-1 if descents(tokens)[0, action] else 1)


@pytest.mark.parametrize("length", [2, 63, 64, 65, 300])
def test_permutations_are_recognised_at_any_length(length):
    rows = np.random.default_rng(0).permuted(np.tile(np.arange(length), (3, 1)), axis=1)
    assert are_permutations(rows)
    for intruder in [rows[1, 1], length, -1]:
        rows[1, 0] = intruder
        assert not are_permutations(rows)
