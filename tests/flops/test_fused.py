"""A fused kernel costs what the plain products that it replaces cost."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from stepwatch import count_flops
from stepwatch.measure.flops import count_call
from stepwatch.measure.flops.formulas import FORMULAS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:TF32 acceleration", "ignore:LSTM with proj")
aten = torch.ops.aten
BACKENDS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]


def figures(counted):
    assert counted.uncounted == {}
    return counted.forward, counted.backward, counted.activations


def count(call, backward=True):
    return figures(count_call(nn.Module(), call, backward=backward))


def by_formula(name, **arguments):
    """FLOPs of an operator that only an accelerator can run. The names must be ones that its schema has."""
    assert set(arguments) <= {declared.name for declared in getattr(aten, name).default._schema.arguments}
    return 2 * FORMULAS[f"aten::{name}"](arguments, None).macs


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("causal", [False, True])
def test_attention(backend, causal):
    q, k, v = (torch.randn(1, 12, 64, 64, requires_grad=True) for _ in range(3))
    with sdpa_kernel(backend):
        counted = count(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal))
    assert counted == (12_582_912, 25_165_824, 2 * 12 * 64 * 64)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("needs", list(itertools.product([True, False], repeat=3)))
def test_grouped_query_cross_attention_equals_the_written_out_form(backend, needs):
    shapes = [(2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]
    q, k, v = (torch.randn(shape, requires_grad=need) for shape, need in zip(shapes, needs, strict=True))
    plain = count(lambda: (q @ k.repeat_interleave(3, 1).mT).softmax(-1) @ v.repeat_interleave(3, 1))
    with sdpa_kernel(backend):
        assert count(lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)) == plain


@pytest.mark.parametrize(
    "kernel",
    [
        lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v),
        lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, None, True),
        lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True),
        lambda q, k, v: aten._flash_attention_forward(
            *(x.transpose(1, 2) for x in (q, k, v)), None, None, 5, 7, 0.0, False, False
        ),
    ],
    ids=["flash", "efficient", "cudnn", "flash, length first"],
)
def test_cuda_attention_kernels_on_the_meta_device(kernel):
    q, k, v = (torch.empty(2, 3, n, 8, device="meta", dtype=torch.half, requires_grad=True) for n in (5, 7, 7))
    flops = 2 * 2 * (2 * 3 * 5 * 7 * 8)
    assert count(lambda: kernel(q, k, v)[0])[:2] == (flops, 2 * flops)


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("_scaled_dot_product_attention_math_for_mps", 1),
        ("_scaled_dot_product_fused_attention_overrideable", 1),
        ("_scaled_dot_product_fused_attention_overrideable_backward", 2),
    ],
)
def test_mps_and_xpu_attention_formulas(name, passes):
    q, k, v = (torch.empty(2, 3, *sizes, requires_grad=True) for sizes in [(5, 8), (7, 8), (7, 4)])
    assert by_formula(name, query=q, key=k, value=v) == passes * 2 * (2 * 3 * 5 * 7) * (8 + 4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    q = torch.randn(1, 12, 64, 64)
    assert count(lambda: flex_attention(q, q, q), backward=False) == (12_582_912, None, 2 * 12 * 64 * 64)


def test_packed_sequences_are_listed_because_shapes_do_not_give_their_lengths():
    q = torch.empty(12, 3, 8, device="meta", dtype=torch.half)
    ends = torch.empty(3, device="meta", dtype=torch.int32)
    counted = count_call(
        nn.Module(), lambda: aten._flash_attention_forward(q, q, q, ends, ends, 7, 7, 0.0, False, False), backward=False
    )
    assert (counted.forward, counted.uncounted) == (0, {"aten::_flash_attention_forward": 1})


@pytest.mark.parametrize("mode", ["train", "eval", "frozen", "inference", "scripted"])
def test_encoder_layer(mode):
    layer = nn.TransformerEncoderLayer(512, 4, 512, batch_first=True).train(mode == "train")
    layer.requires_grad_(mode != "frozen")
    if mode == "scripted":  # ignores the switch that turns the fused path off
        layer = torch.jit.script(layer)
    with torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
        counted = count_flops(layer, torch.randn(1, 64, 512))
    assert figures(counted) == (209_715_200, None, 7 * 64 * 512 + 4 * 64 * 64)


def test_native_multi_head_attention_equals_the_module():
    layer, x = nn.MultiheadAttention(16, 4, batch_first=True), torch.randn(2, 5, 16)
    weights = (layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias)
    native = count(lambda: torch._native_multi_head_attention(x, x, x, 16, 4, *weights), backward=False)
    assert native == figures(count_flops(layer, x, x, x))
    assert native[0] == 2 * 10 * (4 * 16 * 16 + 2 * 5 * 16)


def test_padded_encoder_counts_alike_in_training_and_evaluation():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[2], [6]])
    training = figures(count_flops(encoder.train(), x, src_key_padding_mask=padding))
    assert figures(count_flops(encoder.eval(), x, src_key_padding_mask=padding)) == training


@pytest.mark.parametrize("mkldnn", [True, False])
@pytest.mark.parametrize("inference", [True, False])
def test_lstm(mkldnn, inference):
    lstm, x = nn.LSTM(10, 20), torch.randn(5, 3, 10)
    with torch.backends.mkldnn.flags(enabled=mkldnn):
        assert count(torch.inference_mode(inference)(lambda: lstm(x)), backward=False)[0] == 72_000


@pytest.mark.parametrize(("kind", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_packed_recurrence_counts_real_steps(kind, gates):
    packed = nn.utils.rnn.pack_sequence([torch.randn(5, 10), torch.randn(2, 10)])
    assert count_flops(kind(10, 20), packed).forward == 2 * 7 * gates * 20 * (10 + 20)


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"bias": False, "batch_first": True}]
)
@pytest.mark.parametrize("needs", ["weights", "input", "state", "weights input state"])
def test_onednn_lstm_equals_the_unfused_one(options, needs):
    lstm = nn.LSTM(6, 4, **options).requires_grad_("weights" in needs)
    x = torch.randn(3, 3, 6, requires_grad="input" in needs)
    state = torch.zeros(len(lstm.all_weights), 3, 4, requires_grad="state" in needs)
    with torch.backends.mkldnn.flags(enabled=False):
        plain = figures(count_flops(lstm, x, (state, state), backward=True))
    assert figures(count_flops(lstm, x, (state, state), backward=True)) == plain


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.RNN, {}), (nn.GRU, {}), (nn.LSTM, {}), (nn.LSTM, {"proj_size": 3})], ids=str
)
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("frozen", [False, True])
def test_accelerator_recurrence_formulas_equal_the_unfused_count(kind, options, directions, frozen):
    rnn = kind(6, 4, num_layers=2, bidirectional=directions == 2, **options).requires_grad_(not frozen)
    x = torch.randn(5, 2, 6, requires_grad=frozen)
    with torch.backends.mkldnn.flags(enabled=False):
        plain = count_flops(rnn, x, backward=True)

    state = torch.zeros(2 * directions, 2, options.get("proj_size", 4))
    shared = {"input": x, "bidirectional": directions == 2}
    cudnn = {"weight": rnn._flat_weights, "hx": state, **options}
    kernels = [("_cudnn_rnn", "_cudnn_rnn_backward", cudnn)]
    if not options:
        kernels.append(("miopen_rnn", "miopen_rnn_backward", cudnn))
        kernels.append(("_lstm_mps", "lstm_mps_backward", {"params": rnn._flat_weights, "hx": [state, state]}))
    for forward, backward, arguments in kernels:
        assert by_formula(forward, **shared, **arguments) == plain.forward
        assert by_formula(backward, **shared, **arguments) == plain.backward


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True),
        lambda: nn.LSTM(64, 32, num_layers=2, bidirectional=True),
        lambda: nn.GRU(64, 32),
        lambda: nn.ConvTranspose1d(8, 8, 3, groups=2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_accelerator_counts_as_the_cpu_does(build, dtype):
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        pytest.skip("no accelerator")
    model, x = build(), torch.randn(4, 8, 64)
    on_cpu = figures(count_flops(model, x, backward=True))
    assert figures(count_flops(model.to(device, dtype), x.to(device, dtype), backward=True)) == on_cpu
