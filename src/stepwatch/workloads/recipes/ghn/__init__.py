"""A graph hypernetwork (GHN-2), which predicts the weights of a CNN from its graph. Start at recipe.py."""

from .predict import fill_weights, load_hypernetwork
from .recipe import make

__all__ = ["fill_weights", "load_hypernetwork", "make"]
