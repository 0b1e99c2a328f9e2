"""The moment in a backward pass when this rank's gradients are ready, and it begins to wait for the others'."""

import sys
from collections.abc import Callable
from typing import Any

import torch


class GradientWait:
    """The engine calls back in order when the graph is done. Asking first puts us before DDP's wait for ranks."""

    def __init__(self, roots: Any, begins: Callable[[], None]) -> None:
        self._begins = begins
        node = getattr(roots[0], "grad_fn", None) if roots else None
        compiled = getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
        self._hook = None if node is None or compiled else node.register_prehook(self._ask_for_callback)

    def _ask_for_callback(self, gradients: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._begins)

    def remove(self) -> None:
        if self._hook is not None:
            self._hook.remove()
