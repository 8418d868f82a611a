"""What the tuner reports of each alternative."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    """One alternative that the tuner had. `gain` is the share of the time that it saves."""

    name: str
    gain: float | None = None
    noise: float | None = None
    note: str = ""  # why it was not timed

    @property
    def is_kept(self) -> bool:
        return self.gain is not None and self.gain > (self.noise or 0)

    def __str__(self) -> str:
        if self.gain is None:
            return f"dropped, {self.name}: {self.note}"
        change = f"{abs(self.gain):.1%} {'less' if self.gain > 0 else 'more'} time"
        return (
            f"{'kept' if self.is_kept else 'dropped'}, {self.name}: {change} (± {self.noise:.1%})"
        )
