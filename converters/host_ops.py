"""Ops that scikit-learn's exporter writes, and that `onnx.reference` lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun


class ZipMap(OpRun):
    op_domain = "ai.onnx.ml"

    def _run(self, x: np.ndarray, classlabels_int64s: Any, classlabels_strings: Any) -> Any:
        labels = classlabels_strings or classlabels_int64s
        return ([dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()],)


class CategoryMapper(OpRun):
    op_domain = "ai.onnx.ml"

    def _run(
        self,
        x: np.ndarray,
        cats_int64s: Any,
        cats_strings: Any,
        default_int64: int,
        default_string: str,
    ) -> Any:
        to_text = x.dtype == np.int64
        keys, values = (cats_int64s, cats_strings) if to_text else (cats_strings, cats_int64s)
        table, default = (
            dict(zip(keys, values, strict=True)),
            default_string if to_text else default_int64,
        )
        mapped = [table.get(item, default) for item in x.reshape(-1).tolist()]
        return (np.array(mapped, object if to_text else np.int64).reshape(x.shape),)
