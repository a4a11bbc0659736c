import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortinterp.tasks.sequence import SortingTask, benchmarks

four = st.lists(st.integers(0, 3), min_size=4, max_size=4)


@given(four, four)
def test_benchmarks_follow_their_definitions(sequence, output):
    found = {name: each[0] for name, each in benchmarks(np.array([sequence]), np.array([output])).items()}
    assert found == {
        "token_accuracy": sum(a == b for a, b in zip(output, sorted(sequence), strict=True)) / 4,
        "sequence_accuracy": output == sorted(sequence),
        "all_ascending": output == sorted(output),
        "contains_all_inputs": set(sequence) <= set(output),
    }


@pytest.mark.parametrize(("unique", "size"), [(False, 64), (True, 24)])
def test_samples_cover_exactly_the_listed_inputs(unique, size):
    task = SortingTask(3, 4, unique)
    listed = set(map(tuple, task.every_input()))
    assert len(listed) == task.size == size
    assert set(map(tuple, task.training_batch(np.random.default_rng(0), 2000))) == listed


def test_training_never_sees_a_held_out_input():
    task = SortingTask(4, 10)
    held_out = set(map(tuple, task.held_out()))
    assert held_out & set(map(tuple, task.sample(np.random.default_rng(0), 500)))
    assert not held_out & set(map(tuple, task.training_batch(np.random.default_rng(0), 500)))


def test_too_few_values_for_a_unique_input_are_refused():
    with pytest.raises(ValueError, match="vocabulary of at least 5"):
        SortingTask(5, 4, unique=True)
