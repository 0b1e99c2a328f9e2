"""Matrix products and convolutions, against hand arithmetic."""

import contextlib
from math import prod

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stepwatch import count_flops
from stepwatch.measure.flops import count_call


def count(function, *shapes, backward=True):
    operands = [torch.randn(shape, requires_grad=backward) for shape in shapes]
    return count_call(nn.Module(), lambda: function(*operands), backward=backward)


def test_linear():
    counted = count_flops(nn.Linear(256, 128), torch.randn(1, 256))
    assert (counted.forward, counted.backward, counted.total) == (65_536, None, 65_536)
    assert (counted.activations, counted.parameters, counted.uncounted) == (128, 257 * 128, {})


PRODUCTS = {
    "mm": (torch.mm, [(3, 5), (5, 7)], 3 * 5 * 7, 3 * 7),
    "addmm": (torch.addmm, [(7,), (3, 5), (5, 7)], 3 * 5 * 7, 3 * 7),
    "addmm_": (lambda a, b: torch.zeros(3, 7).addmm_(a, b), [(3, 5), (5, 7)], 3 * 5 * 7, 3 * 7),
    "bmm": (torch.bmm, [(2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7, 2 * 3 * 7),
    "baddbmm": (torch.baddbmm, [(7,), (2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7, 2 * 3 * 7),
    "addbmm": (torch.addbmm, [(7,), (2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7, 3 * 7),
    "mv": (torch.mv, [(3, 5), (5,)], 15, 3),
    "addmv": (lambda c, m, v: torch.addmv(c, m, v, alpha=2, beta=3), [(3,), (3, 5), (5,)], 15, 3),
    "dot": (torch.dot, [(5,), (5,)], 5, 1),
    "vdot": (torch.vdot, [(5,), (5,)], 5, 1),
    "broadcast": (torch.matmul, [(2, 1, 3, 5), (4, 5, 7)], 8 * 3 * 5 * 7, 8 * 3 * 7),
    "stack by vector": (torch.matmul, [(2, 3, 5), (5,)], 30, 6),
    "vector by matrix": (torch.matmul, [(5,), (5, 7)], 35, 7),
    "linear of a vector": (F.linear, [(5,), (7, 5), (7,)], 35, 7),
    "einsum": (lambda a, b: torch.einsum("bhid,bhjd->bhij", a, b), [(2, 3, 4, 5), (2, 3, 6, 5)], 720, 144),
    "tensordot": (torch.tensordot, [(3, 4, 5), (4, 5, 7)], 3 * 20 * 7, 21),
}


@pytest.mark.parametrize(("function", "shapes", "macs", "outputs"), PRODUCTS.values(), ids=PRODUCTS)
def test_product(function, shapes, macs, outputs):
    counted = count(function, *shapes)
    assert (counted.forward, counted.backward, counted.activations) == (2 * macs, 4 * macs, outputs)
    whole = count(torch.inference_mode()(function), *shapes, backward=False)
    assert (whole.forward, whole.activations, whole.uncounted) == (2 * macs, outputs, {})


def test_bilinear():
    batch, left, right, out = 2, 3, 5, 7
    counted = count(F.bilinear, (batch, left), (batch, right), (out, left, right))
    through_weight = batch * out * left * right
    assert counted.forward == 2 * (through_weight + batch * out * right)
    assert counted.backward == 2 * (3 * through_weight + batch * left * right + batch * out * right)


def test_grouped_product_bills_each_row_to_one_expert():
    tokens = torch.empty(32, 16, dtype=torch.bfloat16, device="meta")
    experts = torch.empty(4, 24, 16, dtype=torch.bfloat16, device="meta").mT
    ends = torch.empty(4, dtype=torch.int32, device="meta")
    counted = count_call(nn.Module(), lambda: torch._grouped_mm(tokens, experts, ends), backward=False)
    assert counted.forward == 2 * 32 * 16 * 24


@pytest.mark.parametrize(("input_gradient", "backward"), [(True, 49_152), (False, 24_576)])
def test_transposed_convolution(input_gradient, backward):
    image = torch.randn(2, 4, 8, 8, requires_grad=input_gradient)
    counted = count_flops(nn.ConvTranspose2d(4, 6, 2, stride=2), image, backward=True)
    assert (counted.forward, counted.backward) == (24_576, backward)


def test_depthwise_convolution():
    image = torch.randn(2, 8, 16, 16, requires_grad=True)
    counted = count_flops(nn.Conv2d(8, 8, 3, padding=1, groups=8), image, backward=True)
    assert (counted.forward, counted.backward) == (73_728, 147_456)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_convolution_equals_the_sum_of_its_output_on_ones(rank, groups, kind, batch):
    # With ones everywhere and no padding, every multiply-accumulate adds exactly one to the output.
    layer = getattr(nn, f"{kind}{rank}d")(4, 8, 3, stride=2, dilation=2, groups=groups, bias=False)
    nn.init.ones_(layer.weight)
    ones = torch.ones(*batch, 4, *[7] * rank, requires_grad=True)
    output = layer(ones).detach()
    flops = 2 * round(output.sum().item())
    counted = count_flops(layer, ones, backward=True)
    assert (counted.forward, counted.backward, counted.activations) == (flops, 2 * flops, prod(output.shape))


def test_training_only_a_bias_needs_no_product():
    layer = nn.Conv2d(2, 2, 3)
    layer.weight.requires_grad_(False)
    assert count_flops(layer, torch.randn(1, 2, 5, 5), backward=True).backward == 0


@pytest.mark.parametrize("tied", [True, False])
def test_embedding_with_a_head(tied):
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100, bias=False))
    if tied:
        model[1].weight = model[0].weight
    counted = count_flops(model, torch.arange(8))
    assert (counted.forward, counted.parameters) == (25_600, 1600 if tied else 3200)


@pytest.mark.parametrize(
    "context",
    [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)],
)
def test_the_callers_context_changes_nothing(context):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Linear(6, 5))
    with context():
        counted = count_flops(model, torch.randn(1, 2, 8), backward=True)
    convolution, linear = 2 * 24 * 6, 2 * 4 * 6 * 5
    assert (counted.forward, counted.backward) == (convolution + linear, convolution + 2 * linear)


def test_jagged_rows_count_without_padding():
    rows = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)], layout=torch.jagged)
    counted = count_flops(nn.Linear(8, 4), rows)
    assert (counted.forward, counted.uncounted) == (2 * 7 * 8 * 4, {})


@torch.library.custom_op("stepwatch_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (torch.fft.rfft, "aten::_fft_r2c"),
        (lambda x: torch.linalg.solve(x, x), "aten::_linalg_solve_ex"),
        (torch.linalg.svd, "aten::_linalg_svd"),
        (lambda x: torch.cdist(x, x), "aten::_cdist_forward"),
        (lambda x: x.to_sparse() @ x, "aten::mm"),
        (mystery, "stepwatch_test::mystery"),
    ],
)
def test_heavy_operators_without_a_formula_are_listed(function, operator):
    counted = count(lambda x: (function(x), function(x)), (4, 4), backward=False)
    assert (counted.forward, counted.uncounted) == (0, {operator: 2})


def test_light_operators_are_neither_counted_nor_listed():
    def light(x):
        with torch.profiler.record_function("light"):
            return F.normalize(F.interpolate(x, scale_factor=2, mode="bilinear").softmax(-1) * 2)

    counted = count(light, (1, 2, 4, 4))
    assert (counted.total, counted.uncounted) == (0, {})
