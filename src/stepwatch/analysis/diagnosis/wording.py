"""Figures as findings give them."""

from pathlib import PurePath


def span(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:.3g} ms"


def mebibytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:,.2f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:,.0f} MiB"


def short(location: str) -> str:
    """`file:line` without its folders."""
    return PurePath(location).name
