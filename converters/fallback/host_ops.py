"""Ops on strings and maps that `onnx.reference` lacks or gets wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_tfidf_vectorizer
from onnx.reference.ops.aionnxml import op_label_encoder

from jaxgraph.converters.fallback.re2 import compile_re2


class ZipMap(OpRun):
    op_domain = "ai.onnx.ml"

    def _run(self, x: np.ndarray, classlabels_int64s: Any, classlabels_strings: Any) -> Any:
        labels = classlabels_strings or classlabels_int64s
        return ([dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()],)


class DictVectorizer(OpRun):
    """One row, of the map's own value type."""

    op_domain = "ai.onnx.ml"

    def _run(self, x: dict[Any, Any], int64_vocabulary: Any, string_vocabulary: Any) -> Any:
        dtype = np.asarray(next(iter(x.values()), np.float32(0))).dtype
        absent, dtype = ("", object) if dtype.kind in "OU" else (0, dtype)
        keys = string_vocabulary or int64_vocabulary
        x = {str(key): value for key, value in x.items()} if string_vocabulary else x
        return (np.array([[x.get(key, absent) for key in keys]], dtype),)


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
        table = dict(zip(keys, values, strict=True))
        default = default_string if to_text else default_int64
        mapped = [table.get(item, default) for item in x.reshape(-1).tolist()]
        return (np.array(mapped, object if to_text else np.int64).reshape(x.shape),)


class LabelEncoder(op_label_encoder.LabelEncoder):
    """The reference lacks the first version, in which a class's number is its position."""

    op_domain = "ai.onnx.ml"

    def _run(self, x: np.ndarray, classes_strings: Any = None, **attributes: Any) -> Any:
        if classes_strings:
            numbers, strings = list(range(len(classes_strings))), classes_strings
            if x.dtype == np.int64:
                attributes |= {"keys_int64s": numbers, "values_strings": strings}
            else:
                attributes |= {"keys_strings": strings, "values_int64s": numbers}
        return super()._run(x, **attributes)


class TfIdfVectorizer(op_tfidf_vectorizer.TfIdfVectorizer):
    """The reference counts through to each offset, however far beyond the pool that lies."""

    op_domain = ""

    def __init__(self, node: onnx.NodeProto, run_params: dict[str, Any]) -> None:
        attributes = {each.name: each for each in node.attribute}
        pools = (each for name, each in attributes.items() if name.startswith("pool_"))
        size = max((len(each.ints) + len(each.strings) for each in pools), default=0)
        if not all(0 <= offset <= size for offset in attributes["ngram_counts"].ints):
            raise ValueError(f"ngram_counts points beyond the pool of {size} items")
        super().__init__(node, run_params)

    def _run(self, x: np.ndarray, *, max_skip_count: int, **attributes: Any) -> Any:
        skips = min(max_skip_count, x.size)  # and it tries each skip, however far beyond the row
        return super()._run(x, max_skip_count=skips, **attributes)


class RegexFullMatch(OpRun):
    """The reference reads the pattern as one of Python's."""

    op_domain = ""

    def _run(self, x: np.ndarray, pattern: str) -> Any:
        matches = map(compile_re2(pattern).fullmatch, x.flat)
        return (np.fromiter(map(bool, matches), bool, x.size).reshape(x.shape),)


class StringNormalizer(OpRun):
    """The reference strips accents, and sets the whole process's locale to the model's."""

    op_domain = ""

    def _run(
        self,
        x: np.ndarray,
        case_change_action: str,
        is_case_sensitive: int,
        locale: str | None,
        stopwords: Any,
    ) -> Any:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"the input must be one row, not {list(x.shape)}")
        if case_change_action not in _CASE_CHANGES:
            raise ValueError(f"case_change_action={case_change_action!r} is not supported")
        fold = _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
        stops = {_recased(word, fold) for word in stopwords or ()}
        kept = [word for word in x.reshape(-1).tolist() if _recased(word, fold) not in stops]
        words = [_recased(word, _CASE_CHANGES[case_change_action]) for word in kept] or [""]
        return (np.array(words, object).reshape(*x.shape[:-1], -1),)


_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "LOWER": str.lower,
    "UPPER": str.upper,
    "NONE": str,
}


def _recased(word: str, change: Callable[[str], str]) -> str:
    """One character for one, as the C library does it: "ß" does not become "SS"."""
    return "".join(new if len(new := change(old)) == 1 else old for old in word)


OWN_OPS = [
    CategoryMapper,
    DictVectorizer,
    LabelEncoder,
    RegexFullMatch,
    StringNormalizer,
    TfIdfVectorizer,
    ZipMap,
]
