"""Whole models: checkpointing, compilation, nests of outputs and the per-module table."""

import dataclasses

import msgspec
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stepwatch import FlopCount, UsageError, count_flops
from stepwatch.measure.flops import count_call

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
LAYER = 2 * 8 * 64 * 64

RUNNERS = {
    "plain": lambda block, x: block(x),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "non-reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "nested": lambda block, x: checkpoint(lambda y: checkpoint(block, y, use_reentrant=False), x, use_reentrant=True),
    "selective": lambda block, x: checkpoint(
        block,
        x,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.tanh.default]),
    ),
}


class Stack(nn.Module):
    def __init__(self, run=RUNNERS["plain"]):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4))
        self.run = run

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x


def rows(counted):
    return {module.name: (module.forward, module.backward) for module in counted.modules}


def batch():
    return torch.randn(8, 64, requires_grad=True)


@pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)
@pytest.mark.parametrize(("frozen", "backward"), [(False, 524_288), (True, 262_144)])
def test_checkpointing_is_not_billed_twice(run, frozen, backward):
    counted = count_flops(Stack(run).requires_grad_(not frozen), batch(), backward=True)
    assert (counted.forward, counted.backward, counted.activations) == (262_144, backward, 4 * 8 * 64)
    assert [rows(counted)[f"blocks.{i}.0"] for i in range(4)] == [(LAYER, backward // 4)] * 4


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@pytest.mark.parametrize("name", ["plain", "reentrant", "non-reentrant"])
def test_a_custom_function_is_billed_once_to_its_module(name):
    class Custom(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight).tanh()

    model = Stack(RUNNERS[name])
    model.blocks = nn.ModuleList([Custom(64, 64)])
    assert rows(count_flops(model, batch(), backward=True))["blocks.0"] == (LAYER, 2 * LAYER)


def test_a_gradient_taken_inside_the_loss_belongs_to_forward():
    critic, x = nn.Linear(64, 64, bias=False), batch()

    def penalty():
        (gradient,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return gradient.square().sum()

    counted = count_call(critic, penalty, backward=True)
    assert (counted.forward, counted.backward) == (2 * LAYER, LAYER)


def test_backward_skips_what_no_gradient_reaches():
    model = Stack()
    model.blocks[:2].requires_grad_(False)
    counted = count_flops(model, torch.randn(8, 64), backward=True)
    assert [rows(counted)[f"blocks.{i}"][1] for i in range(4)] == [0, 0, LAYER, 2 * LAYER]
    assert count_flops(model.requires_grad_(False), torch.randn(8, 64), backward=True).backward == 0


def test_shared_modules_direct_calls_and_work_outside_the_model():
    model, head = Stack(), nn.Linear(64, 64)
    shared = model.blocks[0][0]
    counted = count_call(model, lambda: head(shared.forward(shared(batch()))).sum(), backward=True)
    assert rows(counted)["blocks.0.0"] == rows(counted)["blocks"] == (2 * LAYER, 4 * LAYER)
    assert (counted.forward, counted.backward) == (3 * LAYER, 6 * LAYER)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


@pytest.mark.parametrize("pack", [Pair, lambda a, b: (a, None, [b, a.argmax()]), lambda a, b: {"a": {"b": (a, b)}}])
def test_backward_starts_from_every_output(pack):
    class Heads(Stack):
        def forward(self, *, model):
            return pack(self.blocks[0](model["x"]), self.blocks[1](model["x"]))

    assert count_flops(Heads(), model={"x": batch()}, backward=True).backward == 4 * LAYER


def test_what_cannot_be_counted_is_refused():
    with pytest.raises(UsageError, match="no tensor in the result, a float"):
        count_call(Stack(), lambda: 1.0, backward=True)
    with pytest.raises(UsageError, match=r"needs a torch\.nn\.Module"):
        count_flops(torch.tanh, batch())
    with pytest.raises(UsageError, match="lazy"):
        count_flops(nn.LazyLinear(4), batch())


@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, batch())])
def test_torchscript_before_and_after_it_optimises(convert):
    model = convert(nn.Sequential(*Stack().blocks))
    for _ in range(3):
        counted = count_flops(model, batch(), backward=True)
        assert rows(counted) == {"": (262_144, 524_288)}
        assert counted.uncounted == {}
        model(batch()).sum().backward()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_convolutions_hidden_by_optimize_for_inference_are_listed():
    model = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(3, 4, 3).eval()))
    assert count_flops(model, torch.randn(1, 3, 8, 8)).uncounted == {"prim::mkldnn_convolution": 1}


@pytest.mark.filterwarnings("ignore")
def test_aot_autograd_is_refused():
    from functorch.compile import memory_efficient_fusion

    with pytest.raises(UsageError, match="before wrapping"):
        count_flops(memory_efficient_fusion(Stack()), batch())


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_counted_and_still_compiles(in_place):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = Stack()
    expected = count_flops(model, batch(), backward=True)
    if in_place:
        model.compile(backend=backend, fullgraph=True)
    else:
        model = torch.compile(model, backend=backend, fullgraph=True)
    for compiled_so_far in (0, 1):
        assert count_flops(model, batch(), backward=True) == expected
        assert len(graphs) == compiled_so_far
        model(batch())
        assert len(graphs) == 1


def test_table():
    counted = count_flops(Stack(), batch(), backward=True)
    lines = [line.split() for line in counted.table().splitlines()]
    assert lines[1] == ["(all)", "Stack", "16.64", "k", "262.14", "k", "524.29", "k", "100.0%"]
    assert [(line[0], line[-1]) for line in lines[3:]] == [(f"blocks.{i}", "25.0%") for i in range(4)]
    assert "blocks.0.0" in counted.table(depth=3)
    assert "Tanh" not in counted.table(depth=3)
    assert msgspec.json.decode(msgspec.json.encode(counted), type=FlopCount) == counted


def test_table_names_what_was_not_counted():
    table = FlopCount(0, None, 0, 0, [], {"aten::_fft_r2c": 2, "mine::scan": 1}).table()
    assert table.splitlines()[-1] == "Not counted: aten::_fft_r2c (2 calls), mine::scan (1 call)"
    assert "Backward" not in table
