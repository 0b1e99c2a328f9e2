"""Settings and their transforms agree, and a script gets what its settings say."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepwatch.monitor.injection import Injection
from stepwatch.records.settings import FACTS, Settings
from stepwatch.transforms import applied, plain_pytorch, transforms_for
from stepwatch.transforms.base import Transform

SCRIPT_HOOKS = [
    Transform.switch_on,
    Transform.loader,
    Transform.optimizer,
    *(hook for name, hook in vars(Transform).items() if name.startswith("script_")),
]


def images():
    return TensorDataset(torch.randn(4, 3, 5, 5))


def one_step(injection, model, loader=None, **optimizer_options):
    """What the table of patches does for one step of a script."""
    read = injection.loader(DataLoader(images()) if loader is None else loader)
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)
    output = injection.call(nn.Module.__call__, model, (torch.randn(2, 3, 5, 5),), {})
    output.sum().backward()
    injection.before_update(optimizer)
    return read, output, optimizer


@pytest.mark.parametrize("name", [name for name, facts in FACTS.items() if facts.scripts])
def test_a_setting_that_claims_to_reach_scripts_has_a_hook_that_does(name):
    owner = name if FACTS[name].transform else name.rpartition("_")[0]  # As torchcompile for torchcompile_mode
    [transform] = transforms_for(Settings(), [owner])
    assert FACTS[owner].scripts and any(map(transform.overrides, SCRIPT_HOOKS))


def test_every_hook_for_scripts_is_called(monkeypatch):
    [kind] = map(type, transforms_for(Settings(), ["pin_memory"]))
    called = set()
    for hook in SCRIPT_HOOKS:

        def spy(*args, hook=hook):
            called.add(hook)
            return hook(*args)

        monkeypatch.setattr(kind, hook.__name__, spy)
    one_step(Injection(Settings(pin_memory=True)), nn.Conv2d(3, 2, 3))
    assert called == set(SCRIPT_HOOKS)


def test_the_loader_settings_reach_a_copy_of_the_training_loader_alone():
    injection, loader = Injection(Settings(loader_workers=3, prefetch_factor=5, pin_memory=True)), DataLoader(images())
    read, *_ = one_step(injection, nn.Conv2d(3, 2, 3), loader)
    assert (read.num_workers, read.prefetch_factor, read.pin_memory, loader.num_workers) == (3, 5, True, 0)
    assert injection.training_loader is loader and injection.loader(other := DataLoader([1])) is other
    own = injection.loader(DataLoader(images(), num_workers=1, prefetch_factor=7))
    assert (own.num_workers, own.prefetch_factor) == (1, 7)


@pytest.mark.parametrize(("own", "warnings"), [(0, 0), (1, 1), (2, 0)])
def test_workers_that_cannot_replace_a_scripts_own_are_warned_of(capfd, own, warnings):
    injection, loader = Injection(Settings(loader_workers=2)), DataLoader(images(), num_workers=own)
    assert [injection.loader(loader).num_workers for _ in range(2)] == [own or 2] * 2
    assert capfd.readouterr().err.count("the script has set num_workers=1") == warnings


def test_what_a_script_chose_is_seen_under_the_default_settings(monkeypatch):
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    torch._dynamo.utils.reset_frame_count()
    plain, choosy = Injection(Settings()), Injection(Settings())
    one_step(plain, nn.Conv2d(3, 2, 3))
    assert (plain.chosen(), plain.arithmetic) == (set(), torch.float32)
    model = torch.compile(nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last), backend="eager")
    switches = Settings(tf32=True, cudnn_benchmark=True, threads=torch.get_num_threads() + 1)
    with applied(switches), torch.autocast("cpu", torch.bfloat16):
        one_step(choosy, model, DataLoader(images(), num_workers=1, prefetch_factor=4), foreach=False)
        assert choosy.chosen() == {
            *("tf32", "cudnn_benchmark", "threads", "precision", "channels_last", "torchcompile"),
            *("loader_workers", "prefetch_factor", "optimizer_impl"),
        }
    assert choosy.arithmetic == torch.bfloat16


def test_the_plain_pytorch_for_a_script_computes_what_the_script_did():
    settings, model, inputs = Settings(precision="amp_bfloat16"), nn.Linear(8, 8), torch.randn(4, 8)
    names = {"torch": torch, "model": model, "inputs": inputs}
    exec(plain_pytorch(settings, script=True, device_type="cpu")["precision"], names)
    injected = Injection(settings).call(nn.Module.__call__, model, (inputs,), {})
    torch.testing.assert_close(names["output"], injected, rtol=0, atol=0)
    assert not torch.equal(injected, model(inputs))


@pytest.mark.parametrize("script", [True, False])
def test_every_transform_has_plain_pytorch_that_parses(script):
    for name, facts in FACTS.items():
        if facts.transform:
            value = facts.choices[1] if facts.choices else 2 if facts.limits else True
            code = plain_pytorch(Settings(**{name: value}), script=script, device_type="cuda")
            assert list(code) == [name]
            compile(code[name], name, "exec")


def test_a_pickle_that_names_the_old_path_still_recomputes():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    plain, inputs = copy.deepcopy(model), torch.randn(3, 2)
    transforms_for(Settings(grad_checkpointing=True))[0].model(model)
    saved = pickle.dumps(model, 0)
    old = saved.replace(b"stepwatch.transforms.activation_checkpoint", b"stepwatch.engine.recompute")
    assert old != saved and torch.equal(pickle.loads(old)(inputs), plain(inputs))


def tf32_flags():
    """Both of torch's spellings. None stands for a getter that raises because the two disagree."""
    cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    flags = [each.fp32_precision for each in (cublas, cudnn.conv, cudnn.rnn, torch.backends.mkldnn.matmul)]
    for read in (lambda: cublas.allow_tf32, lambda: cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            flags.append(read())
        except RuntimeError:
            flags.append(None)
    return flags


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize(
    "users_code",
    [
        "pass",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_tf32_is_set_and_put_back_whichever_spelling_the_user_chose(users_code, allowed):
    try:
        exec(users_code)
        before = tf32_flags()
        with applied(Settings(tf32=allowed)):
            *newer, _, cublas, cudnn, matmul = tf32_flags()
        assert newer == ["tf32" if allowed else "ieee"] * 3
        assert (cublas, cudnn, matmul) == (allowed, allowed, "high" if allowed else "highest")
        assert tf32_flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True
        for owner in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            owner.fp32_precision = "none"


def test_settings_reach_a_model_that_ddp_has_wrapped(in_project):
    Path("tuned.toml").write_text('channels_last = true\noptimizer_impl = "fused"\ntorchcompile = "eager"')
    script = Path(__file__).with_name("ddp_script.py")
    command = [sys.executable, "-m", "stepwatch", "watch", "--settings", "tuned.toml", str(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "strides" not in done.stderr, done.stderr
    for rank in range(2):
        for seen in json.loads(Path(f"rank{rank}.json").read_text()):
            assert seen.pop("error") < 1e-5
            assert seen == {"channels_last": True, "fused": True, "compiled": True}
