"""The arguments of `generate`, checked before anything changes."""

from __future__ import annotations

import math
import numbers
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.errors import Error
from jaxgraph.serving.rearranging import whole_numbers

_MOST_IDS = 2**31  # they are int32 on the device


class Request(NamedTuple):
    prompts: tuple[np.ndarray, ...]
    max_new_tokens: int
    eos: tuple[int, ...]
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    num_beams: int
    seed: int
    inputs: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        vocabulary: int | None,
        input_ids: Any,
        max_new_tokens: Any,
        eos_token_id: Any = None,
        temperature: Any = 0,
        top_k: Any = None,
        top_p: Any = None,
        repetition_penalty: Any = None,
        num_beams: Any = 1,
        seed: Any = None,
        inputs: Any = None,
    ) -> Request:
        prompts, eos = (
            _prompts(input_ids),
            whole_numbers(() if eos_token_id is None else eos_token_id),
        )
        if eos is None or eos.ndim > 1:
            raise Error(f"eos_token_id must be an id or a list of ids, not {eos_token_id!r}")
        for i, prompt in enumerate(prompts):
            _require_known(f"row {i} of input_ids", prompt, vocabulary)
        _require_known("eos_token_id", eos.ravel(), vocabulary)
        if not (_is_real(temperature) and 0 <= temperature < math.inf):
            raise Error(f"temperature must be 0 or a positive number, not {temperature!r}")
        if not (top_p is None or (_is_real(top_p) and 0 < top_p <= 1)):
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        penalty = repetition_penalty
        if not (penalty is None or (_is_real(penalty) and 0 < penalty < math.inf)):
            raise Error(f"repetition_penalty must be a positive number, not {penalty!r}")
        if require_count("num_beams", num_beams) > 1 and temperature:
            raise Error("beam search does not sample: give num_beams or a temperature, not both")
        if not isinstance(seed, numbers.Integral | None):
            raise Error(f"the seed must be an integer, not {seed!r}")
        return cls(
            prompts,
            require_count("max_new_tokens", max_new_tokens),
            tuple(dict.fromkeys(eos.ravel().tolist())),
            float(temperature),
            None if top_k is None else require_count("top_k", top_k),
            None if top_p in (None, 1) else float(top_p),
            None if penalty in (None, 1) else float(penalty),
            int(num_beams),
            secrets.randbits(64) if seed is None else int(seed) % 2**64,
            {} if inputs is None else inputs,
        )


def _prompts(input_ids: Any) -> tuple[np.ndarray, ...]:
    try:
        rows = list(map(whole_numbers, input_ids))
    except TypeError:  # it has no rows
        rows = [None]
    prompts = tuple(row for row in rows if row is not None and row.ndim == 1)
    if len(prompts) < len(rows):
        raise Error("input_ids must be rows of whole numbers, as [[1, 2, 3]] is for one prompt")
    if not prompts or not all(map(len, prompts)):
        raise Error("a prompt is empty: input_ids needs at least one id in each row")
    return prompts


def _require_known(what: str, ids: np.ndarray, vocabulary: int | None) -> None:
    if (unknown := ids[(ids < 0) | (ids >= (vocabulary or _MOST_IDS))]).size:
        size = f" of {vocabulary} ids" if vocabulary else ""
        raise Error(f"{what} has the id {unknown[0]}, which is outside the vocabulary{size}")


def require_count(name: str, count: Any) -> int:
    if not (_is_real(count) and isinstance(count, numbers.Integral) and int(count) >= 1):
        raise Error(f"{name} must be a whole number from 1 up, not {count!r}")
    return int(count)


def _is_real(number: Any) -> bool:
    return isinstance(number, numbers.Real) and not isinstance(number, bool)
