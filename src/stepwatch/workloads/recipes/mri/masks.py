"""Which lines of k-space a scan measures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwatch as sw

from ..common import check_choice, check_number, check_whole

Lines = NDArray[np.bool_]


@dataclass(frozen=True)
class Masks:
    kind: str
    rates: list[tuple[int, float]]
    """Pairs of acceleration and centre fraction. Each mask takes one of them."""

    @classmethod
    def from_options(cls, kind: str, acceleration: Any, centre_fraction: Any) -> "Masks":
        check_choice(("random", "equispaced", "offset"), mask=kind)
        accelerations, fractions = (v if isinstance(v, list | tuple) else [v] for v in (acceleration, centre_fraction))
        if not accelerations or len(accelerations) != len(fractions):
            raise sw.UsageError("Give one centre_fraction for each acceleration, as in 4,8 and 0.08,0.04.")
        rates = list(zip(accelerations, fractions, strict=True))
        for speed, fraction in rates:
            check_whole(2, acceleration=speed)
            check_number(0, 1, centre_fraction=fraction)
            if kind == "random" and fraction > 1 / speed:
                raise sw.UsageError(f"A centre_fraction of {fraction} is over 1/{speed} of the lines. Lower it.")
        return cls(kind, rates)

    def check_width(self, width: int) -> None:
        for _, fraction in self.rates:
            if not 1 <= round(width * fraction) < width:
                raise sw.UsageError(
                    f"A centre_fraction of {fraction} keeps {round(width * fraction)} of {width} lines. "
                    "Choose one that keeps some, and not all."
                )

    def draw(self, width: int, rng: np.random.Generator) -> tuple[Lines, Lines]:
        """The lines that are measured, and the block of them at the centre."""
        acceleration, fraction = self.rates[rng.integers(len(self.rates))]
        kept = round(width * fraction)
        line, first = np.arange(width), (width - kept + 1) // 2
        centre = (first <= line) & (line < first + kept)
        if self.kind == "random":
            return centre | (rng.random(width) < (width / acceleration - kept) / (width - kept)), centre
        offset = int(rng.integers(acceleration))
        if self.kind == "equispaced":
            return centre | (line % acceleration == offset), centre
        # A line nearly repeats its mirror image, so the two halves are shifted against each other.
        up, down = (offset + 2, offset - 1) if offset % 2 else (offset + 1, offset + 2)
        frequency = line - width // 2
        along = np.where(frequency >= 0, frequency - up, -1 - frequency - down)
        return centre | ((along >= 0) & (along % acceleration == 0)), centre
