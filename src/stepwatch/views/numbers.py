"""Numbers with only the digits that mean something."""

import math

UNKNOWN = "–"


def number(value: float | None, error: float | None = None) -> str:
    """Three significant digits; or, given an error, as far as that error's first digit, and from two to four."""
    if value is None or not math.isfinite(value):
        return UNKNOWN if value is None else str(value)
    if value == 0:
        return "0"
    digits = 3 if not error else min(4, max(2, _magnitude(value) - _magnitude(error) + 1))
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.{max(0, digits - 1 - _magnitude(rounded))}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return _scaled(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "µs")])


def duration_ms(milliseconds: float | None) -> str:
    return duration(milliseconds and milliseconds / 1000)


def size(byte_count: float | None) -> str:
    return _scaled(byte_count, [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")])


def flop_rate(flops_per_sec: float | None) -> str:
    return _scaled(flops_per_sec, [(1e12, "TFLOP/s"), (1e9, "GFLOP/s"), (1e6, "MFLOP/s")])


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.0%}" if abs(share) >= 0.0995 or share == 0 else f"{share:.1%}"


def _scaled(value: float | None, units: list[tuple[float, str]]) -> str:
    if value is None:
        return UNKNOWN
    scale, unit = next((entry for entry in units if abs(value) >= entry[0] * 0.9995), units[-1])
    return f"{number(value / scale)} {unit}"


def _magnitude(value: float) -> int:
    return math.floor(math.log10(abs(value)))
