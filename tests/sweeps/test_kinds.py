import numpy as np
import pytest

import sortinterp as si

SHAPE = {"length": 3, "vocab": 4, "n_layers": 1, "d_model": 8}


def test_a_sweep_trains_the_sorters_that_train_sorter_does(tmp_path):
    runs = si.sweep(tmp_path, kind="sorter", l1=[0, 1e-4], seed=2, steps=6, snapshots=[3], **SHAPE)
    assert runs.l1.tolist() == [0, 1e-4]
    swept, alone = si.load(runs.path[1]), si.train_sorter(si.sorter_config(**SHAPE), 6, seed=2, l1=1e-4)
    np.testing.assert_equal(swept.network.weights(), alone.network.weights())
    assert list(swept.snapshots) == [3]
    assert runs.token_accuracy[1] == si.evaluate(alone).token_accuracy


def test_a_run_that_diverges_is_recorded_and_the_rest_go_on(tmp_path):
    with pytest.warns(UserWarning, match="1 of 2 runs failed"):
        runs = si.sweep(tmp_path, kind="sorter", learning_rate=[1e-3, 1e30], steps=3, **SHAPE)
    assert runs.error.isna().tolist() == [True, False]
    assert "diverged" in runs.error[1]


def test_an_impossible_point_stops_the_sweep_before_any_training(tmp_path):
    with pytest.raises(ValueError, match="5 unique values"):
        si.sweep(tmp_path / "runs", kind="sorter", **SHAPE | {"length": [3, 5]}, unique=True)
    assert not (tmp_path / "runs").exists()
