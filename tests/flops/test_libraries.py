"""Counts by fvcore and DeepSpeed."""

import sys

import pytest
import torch
from torch import nn

from stepwatch import UsageError, count_flops
from stepwatch.measure.flops import count_with

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.mark.parametrize(("library", "activations"), [("fvcore", 144 + 5), ("deepspeed", None)])
def test_a_library_agrees_on_plain_layers(library, activations):
    pytest.importorskip(library)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
    image, linear = torch.randn(1, 3, 8, 8), nn.functional.linear
    counted = count_with(library, model, (image,))
    assert (counted.forward, counted.backward) == (2 * (144 * 27 + 144 * 5), None)
    assert (counted.activations, counted.uncounted) == (activations, {})
    assert counted.modules == count_flops(model, image).modules
    assert nn.functional.linear is linear


def test_fvcore_admits_that_it_skips_attention():
    pytest.importorskip("fvcore")
    layer = nn.TransformerEncoderLayer(8, 2, 8)
    assert count_with("fvcore", layer, (torch.randn(3, 1, 8),)).uncounted == {"aten::scaled_dot_product_attention": 1}


@pytest.mark.parametrize("library", ["fvcore", "deepspeed"])
def test_a_missing_library_gives_the_install_command(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UsageError, match=f"pip install {library}"):
        count_with(library, nn.Linear(1, 1), (torch.ones(1),))


def test_a_misspelt_library():
    with pytest.raises(UsageError, match="Did you mean fvcore"):
        count_with("fvcor", nn.Linear(1, 1), (torch.ones(1),))
