"""Leaving out torch's wrapper around an update must change nothing that anyone can see."""

import copy
import functools
import sys
import warnings

import pytest
import torch
from engine import toys
from engine.toys import batches, by_hand, mlp, weights
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stepwatch.engine.optimizer_calls import plain_update, quick_update


def with_gradient(kind=torch.optim.SGD):
    """An optimizer whose every update takes 1 from its one parameter."""
    parameter = torch.zeros(1, requires_grad=True)
    parameter.grad = torch.ones(1)
    return kind([parameter], lr=1.0), parameter


def functions_called_by(action):
    names = set()
    sys.setprofile(lambda frame, event, _: names.add(frame.f_code.co_qualname))
    try:
        action()
    finally:
        sys.setprofile(None)
    return names


def test_weights_and_rates_are_those_of_a_plain_loop():
    data, model = batches(4, 4, 4, 4), mlp()
    optimizer = toys.adamw(model.parameters())
    scheduler, update = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0), quick_update(optimizer)
    with warnings.catch_warnings(action="error"):  # A scheduler warns if it has seen no update.
        for batch in data:
            optimizer.zero_grad()
            toys.cross_entropy(model, batch).backward()
            called = functions_called_by(update)
            scheduler.step()
    assert torch.equal(weights(model), by_hand(mlp(), data, toys.adamw))
    assert "record_function.__enter__" in functions_called_by(optimizer.step) - called


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.SGD.register_step_pre_hook,
        torch.optim.SGD.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_hook_that_comes_later_is_called(register):
    (optimizer, parameter), calls = with_gradient(), []
    update = quick_update(optimizer)
    update()
    with register(optimizer, lambda *_: calls.append(1)):
        update(), update()
    update()
    assert (len(calls), parameter.item()) == (2, -4)


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_patch_is_called(on_class, is_early):
    (optimizer, parameter), calls = with_gradient(type("Own", (torch.optim.SGD,), {})), []
    owner = type(optimizer) if on_class else optimizer
    patch = functools.wraps(step := owner.step)(lambda *arguments: (calls.append(1), step(*arguments)))
    if is_early:
        owner.step = patch
    update = quick_update(optimizer)
    owner.step = patch
    update(), update(), update()
    assert (len(calls), parameter.item()) == (3, -3)


def test_a_profiler_sees_the_update():
    update = quick_update(with_gradient()[0])
    update()
    with torch.autograd.profiler.profile() as profile:
        update(), update()
    assert [event.name for event in profile.function_events].count("Optimizer.step#SGD.step") == 2


@pytest.mark.parametrize("make", [plain_update, quick_update])
def test_a_copy_updates_the_copied_optimizer(make):
    optimizer, parameter = with_gradient()
    copied, update = copy.deepcopy((parameter, make(optimizer)))
    copied.grad = torch.ones(1)
    update(), update()
    assert (copied.item(), parameter.item()) == (-2, 0)
