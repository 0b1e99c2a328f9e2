"""Counting leaves nothing behind."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from stepwatch import count_flops
from stepwatch.measure.flops import count_call

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Restless(nn.Module):
    """Changes as much as a forward pass can."""

    def __init__(self, fail=False):
        super().__init__()
        self.embedding = nn.Embedding(10, 4, max_norm=0.1)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.codebook = nn.Parameter(torch.ones(4))
        self.register_buffer("replaced", torch.zeros(1))
        self.register_buffer("grown", torch.zeros(1))
        self.generator = torch.Generator().manual_seed(1)
        self.calls, self.cache, self.fail = 0, {}, fail

    def forward(self, tokens):
        out = self.layers(self.embedding(tokens)) + torch.rand(4, generator=self.generator)
        self.codebook.data[1:].mul_(0.5)
        self.codebook.data = self.codebook.data + 1
        self.replaced = self.replaced + 1
        self.grown.resize_(100).fill_(1)
        self.calls += 1
        self.cache["last"] = random.random() + np.random.rand()
        self.layers[2].eval()
        if self.fail:
            raise ArithmeticError("forward failed")
        return out


def state(model):
    return {
        "tensors": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "identities": [(id(t), t.data_ptr()) for t in model.parameters()],
        "gradients": [None if p.grad is None else (id(p.grad), p.grad.tolist()) for p in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "switches": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
    }


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fail", [False, True])
def test_state_is_as_it_was(backward, fail):
    model = Restless(fail)
    model.layers[0].weight.grad = torch.ones(4, 4)
    before, generator = state(model), model.generator.get_state()
    with pytest.raises(ArithmeticError) if fail else contextlib.nullcontext():
        count_flops(model, torch.arange(6), backward=backward)
    assert state(model) == before
    assert (model.calls, model.cache) == (0, {})
    assert torch.equal(model.generator.get_state(), generator)


def test_a_scripted_model_keeps_its_statistics():
    model, x = torch.jit.script(Restless().layers), torch.randn(6, 4)
    before = state(model)
    count_flops(model, x, backward=True)
    assert state(model) == before


def test_inputs_and_their_graph_are_untouched():
    leaf = torch.randn(3, 4, requires_grad=True)
    x = leaf.tanh()
    counted = count_flops(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)), x, backward=True)
    assert counted.backward == 2 * counted.forward
    assert torch.equal(x, leaf.tanh())
    assert leaf.grad is None


def test_gradients_outside_the_model_are_kept():
    model, head, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(3, 4, requires_grad=True)
    head.weight.grad = torch.ones(1, 4)
    count_call(model, lambda: head(model(x)), backward=True)
    assert (head.weight.grad.tolist(), head.bias.grad, x.grad) == ([[1.0] * 4], None, None)


@pytest.mark.parametrize("backward", [False, True])
def test_counting_in_the_middle_of_an_autocast_step_changes_no_gradient(backward):
    original, x = Restless().layers, torch.randn(6, 4)

    def gradients(interrupt):
        model = copy.deepcopy(original)
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            interrupt(model)
            loss = model(x).square().sum()
            interrupt(model)
        loss.backward()
        return [parameter.grad.tolist() for parameter in model.parameters()]

    assert gradients(lambda model: count_flops(model, x, backward=backward)) == gradients(lambda model: None)
