"""Seeded quantized tensors and their parameters."""

import ml_dtypes
import numpy as np


def codes(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(limits.min, limits.max, shape, endpoint=True)).astype(dtype)


def scales(*shape, around=0.05, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.uniform(0.7, 1.3, shape) * around, dtype)
