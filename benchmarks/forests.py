"""Trains the zoo's ensembles of trees on seeded data, with their libraries' default settings."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks import zoo

TRAINING_ROWS = 10_000


def export(name: str, path: Path) -> None:
    rng = np.random.default_rng(1)
    x = rng.standard_normal((TRAINING_ROWS, zoo.FOREST_FEATURES), np.float32)
    y = x[:, :10] @ rng.standard_normal(10) + x[:, 10] * x[:, 11] + np.exp(x[:, 12])
    y += rng.standard_normal(len(y)) / 2
    train = _lightgbm if name.startswith("lightgbm") else _random_forest
    path.write_bytes(train(name, x, y))


def _random_forest(name: str, x: np.ndarray, y: np.ndarray) -> bytes:
    """Three classes. By default a tree grows until its leaves are pure."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(max_depth=8 if name.endswith("8") else None, random_state=0)
    forest.fit(x, np.digitize(y, np.quantile(y, [1 / 3, 2 / 3])))
    inputs = [("features", FloatTensorType([None, x.shape[1]]))]
    model = convert_sklearn(forest, name, inputs, target_opset=17, options={"zipmap": False})
    return model.SerializeToString()


def _lightgbm(name: str, x: np.ndarray, y: np.ndarray) -> bytes:
    """By default a tree has 31 leaves."""
    from lightgbm import LGBMRegressor
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    leaves = 255 if name.endswith("255") else 31
    booster = LGBMRegressor(num_leaves=leaves, random_state=0, n_jobs=1, verbose=-1).fit(x, y)
    inputs = [("features", FloatTensorType([None, x.shape[1]]))]
    return convert_lightgbm(booster, name, inputs, target_opset=15).SerializeToString()
