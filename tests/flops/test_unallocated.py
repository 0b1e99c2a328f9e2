"""Counting on the meta device."""

import pytest
import torch
from torch import nn

from stepwatch import count_flops
from stepwatch.measure.flops import without_weights

CPU = torch.device("cpu")


def counter(*shape, dtype=torch.float32):
    return lambda model, device: count_flops(model, torch.ones(shape, dtype=dtype, device=device), backward=True)


class ReadsATensor(nn.Sequential):
    def __init__(self):
        width = int(torch.linspace(0, 8, 2)[1].item())
        super().__init__(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
        self[0].weight = self[2].weight = nn.Parameter(torch.ones(width, width))
        self[0].bias.requires_grad_(False)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), (2, 5, 16)),
        (lambda: nn.LSTM(4, 6, num_layers=2, bidirectional=True), (3, 2, 4)),
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=2), nn.ConvTranspose2d(4, 2, 2)), (2, 4, 6, 6)),
        (ReadsATensor, (3, 8)),
    ],
)
def test_meta_equals_cpu(build, shape):
    count = counter(*shape)
    assert without_weights(build, count) == count(build(), CPU)


def test_a_transformers_model_on_meta_equals_cpu_and_arithmetic():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    count = counter(1, 8, dtype=torch.long)
    counted = count(transformers.GPT2LMHeadModel(config), CPU)
    assert counted.forward == 2 * 8 * (2 * (12 * 16 * 16 + 2 * 8 * 16) + 16 * 50)
    assert counted.backward == 2 * counted.forward
    assert without_weights(lambda: transformers.GPT2LMHeadModel(config), count) == counted


def test_a_model_of_four_terabytes():
    counted = without_weights(lambda: nn.Linear(10**6, 10**6, bias=False), counter(1, 10**6))
    assert (counted.parameters, counted.forward) == (10**12, 2 * 10**12)


def test_a_forward_that_reads_values_gives_none_and_leaves_no_trace():
    class Branching(ReadsATensor):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    before = torch.get_rng_state()
    assert without_weights(Branching, counter(3, 8)) is None
    assert torch.equal(torch.get_rng_state(), before)
    assert nn.Linear(1, 1).weight.device == CPU
