"""The settings that `tune` chooses among: each has its effect, and the right result."""

import copy
import io
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, get_worker_info

import stepwatch as sw
from stepwatch.engine.step import Step
from stepwatch.experiments.tune.search_space import OPTIONS
from stepwatch.experiments.tune.situation import Situation
from stepwatch.measure.device import Device
from stepwatch.records.environment import Environment
from stepwatch.records.survey import LoaderFacts, Survey
from stepwatch.records.tune import Best
from stepwatch.transforms import applied
from stepwatch.transforms.allocator import has_glibc


def workload(model, batches, optimizer=lambda params: torch.optim.SGD(params, 0.1)):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())

    return sw.Workload(model=model, batches=batches, loss=loss, optimizer=optimizer)


def operators_in(call):
    with torch.autograd.profiler.profile() as profile:
        call()
    return {event.key for event in profile.key_averages()}


@pytest.mark.parametrize(("samples", "pieces"), [(7, 3), (2, 4)])
def test_micro_batches_give_the_gradient_of_the_whole(samples, pieces):
    torch.manual_seed(0)
    whole, sizes = nn.Linear(4, 3), []
    split = copy.deepcopy(whole)
    split.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    labels = torch.randint(3, (samples, 5))
    labels[0, 1:] = -100
    batch = torch.randn(samples, 5, 4), labels
    Step(workload(whole, []), sw.Settings(), Device())([batch])
    Step(workload(split, []), sw.Settings(micro_batches=pieces), Device())([batch])
    assert sizes == {7: [3, 2, 2], 2: [1, 1]}[samples]
    torch.testing.assert_close(split.weight, whole.weight)


def test_a_fused_optimizer_takes_over_a_checkpoint_in_another_layout_and_leaves_no_mark():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())
    batch = torch.randn(4, 3, 3, 3), torch.randint(4, (4,))
    plain = Step(workload(model, [], torch.optim.AdamW), sw.Settings(), Device())
    plain([batch])
    settings = sw.Settings(optimizer_impl="fused", channels_last=True)
    fused = Step(workload(copy.deepcopy(model), [], torch.optim.AdamW), settings, Device())
    fused.optimizer.load_state_dict(copy.deepcopy(plain.optimizer.state_dict()))
    plain([batch])
    assert "aten::_fused_adamw_" in operators_in(lambda: fused([batch]))
    torch.testing.assert_close(fused.workload.model[0].weight, model[0].weight)
    assert fused.optimizer.state_dict()["param_groups"] == plain.optimizer.state_dict()["param_groups"]
    torch.save(fused.optimizer, io.BytesIO())


def test_an_optimizer_without_that_implementation_is_refused():
    with pytest.raises(sw.UsageError, match="RMSprop has no fused"):
        Step(workload(nn.Linear(2, 2), [], torch.optim.RMSprop), sw.Settings(optimizer_impl="fused"), Device())


def test_onednn_products_match_and_are_taken_back():
    torch.manual_seed(0)
    layer, rows = nn.Linear(256, 256), torch.randn(4, 64, 256, requires_grad=True)

    def results():
        output = layer(rows)
        odd = [
            rows[0] @ layer.weight[:, ::2],
            rows[0, :2, :3] @ rows[1, :3],
            torch.addmm(rows[0], rows[1], layer.weight, beta=2),
        ]
        return [output, *odd, *torch.autograd.grad(output.square().mean(), [rows, *layer.parameters()])]

    with applied(sw.Settings(onednn_linear=True)):
        assert "mkldnn::_linear_pointwise" in operators_in(results)
        through_onednn = results()
    assert "mkldnn::_linear_pointwise" not in operators_in(results)
    torch.testing.assert_close(through_onednn, results(), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not has_glibc(), reason="needs glibc")
@pytest.mark.parametrize("allocator", ["keep", "huge-pages"])
def test_the_allocator_stops_page_faults(allocator):
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(200 << 20)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with applied(sw.Settings(allocator=allocator)):
        first, again = faults(), faults()
    assert again < first / 10


def test_attention_and_denormals():
    query = torch.randn(1, 2, 8, 8)
    with applied(sw.Settings(attention="math", flush_denormal=True)):
        assert "aten::_scaled_dot_product_attention_math" in operators_in(
            lambda: F.scaled_dot_product_attention(*[query] * 3)
        )
        assert (torch.tensor([1e-30]) * 1e-10).item() == 0
    assert "aten::_scaled_dot_product_attention_math" not in operators_in(
        lambda: F.scaled_dot_product_attention(*[query] * 3)
    )
    assert (torch.tensor([1e-30]) * 1e-10).item() > 0


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((2,), float(get_worker_info().id if get_worker_info() else -1)), index % 2


def test_the_trainer_applies_loader_settings_to_a_copy_and_warns_of_other_hardware(tmp_path):
    model, workers, loader = nn.Linear(2, 2), [], DataLoader(Rows(), 2)
    model.register_forward_pre_hook(lambda _, args: workers.append(args[0][0, 0].item()))
    with pytest.warns(UserWarning, match="tuned on an abacus"):
        trainer = sw.Trainer(workload(model, loader), sw.Settings(loader_workers=2, tuned_on="an abacus"), out=tmp_path)
    trainer.fit(epochs=1)
    assert (workers, loader.num_workers) == ([0, 1, 0, 1], 0)


def test_what_a_gpu_is_offered():
    survey = Survey(
        environment=Environment(stepwatch="", python="", platform="", device="cuda:0", cpu_cores=8, threads=8),
        available={"bfloat16", "float16", "tf32", "compiler", "glibc", "onednn"},
        operators={"convolution", "attention", "products"},
        chosen=set(),
        rounding=2**-23,
        implementations=["fused", "foreach"],
        loader=LoaderFacts(workers=4, takes_any_workers=True, pins=False),
    )
    now = Situation(survey, sw.Settings(), trains=True, batch_size=None, waits_for_data=True, workers_needed=12)
    offered = {option.name: option.values(now) for option in OPTIONS}
    assert {name for name, values in offered.items() if not values} == {
        *("allocator", "oneDNN products", "foreach optimizer", "threads", "denormals", "cores for the loader"),
        *("micro-batches under BatchNorm", "batch size", "batched fetch", "dropout masks", "fused attention"),
        *("unused gradients", "padding", "fused loss", "gradient exchanges"),  # Those that wait for a finding
        *("anomaly detection", "garbage collection", "emptying the cache"),
    }
    assert offered["loader workers"] == [{"loader_workers": 16}]
    [workers] = (option for option in OPTIONS if option.name == "loader workers")
    assert workers.values(replace(now, workers_needed=4.5)) == [{"loader_workers": 8}]
    assert workers.values(replace(now, loading_cpu_share=1.0)) == [{"loader_workers": 8}]  # One for each core
    assert {"torchcompile": "inductor", "torchcompile_mode": "reduce-overhead"} in offered["compile"]
    [compiling] = (option for option in OPTIONS if option.name == "compile")
    survey.has_repeated_blocks = True
    assert compiling.values(now) == [{"torchcompile": "inductor", "torchcompile_regional": True}, *offered["compile"]]
    for option in OPTIONS:
        for changes in offered[option.name]:
            assert sw.Settings(**changes).changes() == changes


@pytest.mark.parametrize(
    ("cores", "threads", "workers", "needed", "changes"),
    [
        (2, 2, 0, 2, [{"threads": 1, "loader_workers": 1}]),
        (16, 16, 0, 16 / 3, [{"threads": 12, "loader_workers": 4}]),  # Loading is a quarter of the CPU time.
        (16, 16, 2, 16 / 3, [{"threads": 14}]),
        (16, 8, 0, 2, []),
        (1, 1, 0, 2, []),
        (2, 2, 0, 0.1, []),
    ],
)
def test_a_cpu_shares_its_cores_between_loading_and_stepping(cores, threads, workers, needed, changes):
    survey = Survey(
        environment=Environment(stepwatch="", python="", platform="", device="cpu", cpu_cores=cores, threads=threads),
        available=set(),
        operators=set(),
        chosen=set(),
        rounding=2**-23,
        implementations=[],
        loader=LoaderFacts(workers=workers, takes_any_workers=True, pins=False),
    )
    now = Situation(survey, sw.Settings(), True, None, waits_for_data=True, workers_needed=needed)
    options = {option.name: option for option in OPTIONS}
    sharing = options["cores for the loader"]
    assert sharing.values(now) == changes
    assert sharing.values(replace(now, waits_for_data=False)) == []
    for each in changes:
        assert options["threads"].values(replace(now, settings=sw.Settings(**each))) == []


def test_an_undecided_gain_is_not_passed_off_as_none():
    hope = Best(
        level="close",
        numerics="close",
        changes={"channels_last": True},
        verdict="undecided",
        speedup=1.25,
        speedup_low=0.8,
        speedup_high=1.95,
    )
    environment = Environment(stepwatch="", python="", platform="")
    summary = sw.TuneSummary(environment=environment, workload="w", mode="train", settings={}, speedup=1, levels=[hope])
    assert str(summary).startswith("Nothing faster found. channels_last=true is undecided, at 1.25× (95% interval 0.80")


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="elsewhere, oneDNN's own answer is right")
def test_bfloat16_that_avx512_emulates_is_slow():
    flags = Path("/proc/cpuinfo")
    if not flags.exists():
        pytest.skip("needs Linux's list of CPU flags")
    assert Device().is_slow_at(torch.bfloat16) == ("avx512_bf16" not in flags.read_text())
