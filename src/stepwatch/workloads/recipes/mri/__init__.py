"""MRI reconstruction from undersampled k-space, with an optional orientation adversary. Start at recipe.py."""

from .recipe import make

__all__ = ["make"]
