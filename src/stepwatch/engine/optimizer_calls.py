"""An optimizer's methods without the profiler ranges that torch opens around them, even when no profiler runs.

Between a model's kernels the caches are cold, and one such range then costs more than all of a step's own code.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from operator import methodcaller
from typing import Any

import torch
from torch.optim import Optimizer

_TORCHS_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"
# Hooks that a later torch keeps elsewhere count as present.
_GLOBAL_PRE_HOOKS = getattr(import_module("torch.optim.optimizer"), "_global_optimizer_pre_hooks", True)
_GLOBAL_POST_HOOKS = getattr(import_module("torch.optim.optimizer"), "_global_optimizer_post_hooks", True)


def quick_zero_grad(optimizer: Any) -> Callable[[], None]:
    is_torchs = getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad
    return partial(_zero_grad, optimizer) if is_torchs else optimizer.zero_grad


def _zero_grad(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def plain_update(optimizer: Any) -> Callable[[], Any]:
    return partial(methodcaller("step"), optimizer)  # A scheduler or a hook may replace the method later.


def quick_update(optimizer: Any) -> Callable[[], Any]:
    """`optimizer.step`, which goes through torch's wrapper whenever a profiler, a hook or a patch would notice."""
    code = getattr(getattr(type(optimizer), "step", None), "__code__", None)
    if code is None or code.co_qualname != _TORCHS_WRAPPER:
        return plain_update(optimizer)
    override = vars(optimizer).get("step")
    if override is not None and not hasattr(override, "_wrapped_by_lr_sched"):
        return plain_update(optimizer)
    return _QuickUpdate(optimizer).step


class _QuickUpdate:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._wrapper, self._override = optimizer, type(optimizer).step, vars(optimizer).get("step")
        self._is_first = True

    def step(self) -> Any:
        optimizer = self._optimizer
        own = optimizer.__dict__
        if (
            self._is_first  # A scheduler's override only notes that there has been an update.
            or type(optimizer).step is not self._wrapper
            or own.get("step") is not self._override
            or own.get("_optimizer_step_pre_hooks", True)
            or own.get("_optimizer_step_post_hooks", True)
            or _GLOBAL_PRE_HOOKS
            or _GLOBAL_POST_HOOKS
            or torch.autograd._profiler_enabled()
        ):
            self._is_first = False
            return optimizer.step()
        return self._wrapper.__wrapped__(optimizer)
