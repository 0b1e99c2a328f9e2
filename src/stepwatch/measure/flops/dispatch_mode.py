"""Sees every operator that torch runs, and hands it to the restorer and the counter."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from stepwatch.measure.flops.formulas import FORMULAS, Arguments, Cost, may_be_heavy

_DENSE = (torch.strided, torch._mkldnn)  # type: ignore[attr-defined]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Autograd writes these products' gradients as broadcast multiplications.
_VECTOR_PRODUCT_NODES = frozenset({"MvBackward0", "AddmvBackward0", "DotBackward0", "VdotBackward0"})


class CostCounter(Protocol):
    def add(self, operator: str, cost: Cost | None, /) -> None:
        """The cost is None for an operator that may be heavy and has no formula."""


class Restorer(Protocol):
    def before(self, operator: Any, arguments: Arguments, tensors: Sequence[Tensor], /) -> None: ...


class CountingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, counter: CostCounter, restorer: Restorer | None) -> None:
        super().__init__()
        self._counter = counter
        self._restorer = restorer
        self._callers_fake_mode = _fake_mode()

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _fake_mode() is not self._callers_fake_mode:
            return func(*args, **kwargs)  # something is tracing a graph, which is not the model's work
        if isinstance(func, torch._ops.HigherOrderOperator):
            # These run graphs of their own, out of our sight. Only flex attention has a formula.
            name = f"higher_order::{func.name()}"
            operands = dict(zip(("query", "key", "value"), args, strict=False))
            self._counter.add(name, FORMULAS[name](operands, None) if name in FORMULAS else None)
            return func(*args, **kwargs)

        arguments = dict(zip(_argument_names(func), args, strict=False)) | kwargs
        tensors = _tensors_among(arguments.values())
        if self._restorer is not None:
            self._restorer.before(func, arguments, tensors)
        if any(is_traceable_wrapper_subclass(tensor) for tensor in tensors):
            return NotImplemented  # the subclass runs first, and we see the plain operators that it uses

        name = func._schema.name
        regular = not any(tensor.is_nested or tensor.layout not in _DENSE for tensor in tensors)
        if regular and name not in FORMULAS and _is_composite(func):
            # Without autograd, as in inference mode, operators such as matmul and lstm arrive whole.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)

        result = func(*args, **kwargs)
        if name in FORMULAS:
            self._counter.add(name, FORMULAS[name](arguments, result) if regular else None)
        elif name == "aten::mul" and _is_vector_product_gradient(arguments):
            self._counter.add(name, Cost(result.numel()))
        elif may_be_heavy(name):
            self._counter.add(name, None)
        return result


def _fake_mode() -> object:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


@cache
def _argument_names(func: Any) -> list[str]:
    return [declared.name for declared in func._schema.arguments]


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """An operator takes them alone or in flat lists."""
    flat = [each for value in values for each in (value if isinstance(value, list | tuple) else (value,))]
    return [each for each in flat if isinstance(each, Tensor)]


@cache
def _is_composite(func: Any) -> bool:
    # Ask the dispatcher, which does not know TorchScript's own operators. The operator's method of this name also
    # reports Python decompositions, and calling a C++ kernel that is not there crashes the process.
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def _is_vector_product_gradient(arguments: Arguments) -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() in _VECTOR_PRODUCT_NODES and isinstance(arguments["other"], Tensor)
