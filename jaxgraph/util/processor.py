"""What the host's CPU changes about the fastest form of a product."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]


@dataclass(frozen=True)
class Processor:
    """The defaults are those of AVX2. The tuner tries the others' too."""

    # The floats in the vectors that XLA's dot runs at full speed, the widest last. With a partial
    # last vector it takes up to twice as long.
    vectors: tuple[int, ...] = (8,)
    # The bytes of a graph's matrices, below which XLA packs them faster than it would stream them.
    least_streamed: int = 0
    # With VNNI, an int8 dot takes a third of a float32 one's time.
    has_integer_dots: bool = False

    @classmethod
    def having(cls, features: Mapping[str, bool]) -> Processor:
        """The features have NumPy's names."""
        if not features.get("AVX512F"):
            return cls()
        is_zen = features.get("AVX512BF16") and not features.get("AVX512FP16")
        has_vnni = bool(features.get("AVX512VNNI"))
        return cls((16,), 64 << 20, has_vnni) if is_zen else cls((8, 16), 0, has_vnni)

    def vector_for(self, rows: int) -> int:
        return next((size for size in self.vectors if rows <= size), self.vectors[-1])


def host() -> Processor:
    return Processor.having(__cpu_features__)
