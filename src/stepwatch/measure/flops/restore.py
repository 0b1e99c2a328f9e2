"""Puts back whatever running a model changes."""

import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from stepwatch.measure.pytree import tensors_in
from stepwatch.records.errors import UsageError


class StateRestorer(ExitStack):
    """On exit, restores a model's tensors and attributes, existing gradients and random state.

    Parameters can fill most of memory, so one is copied only when `before` hears of an operator that writes to it.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        refuse_uncountable(model)
        self._model = model
        self._uncopied: dict[int, torch.UntypedStorage] = {}
        self._leaves: set[int] = set()
        self._devices: set[torch.device] = set()

    def __enter__(self) -> Self:
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.callback(torch.set_rng_state, torch.get_rng_state())
        # Inside an autocast region, a weight cast under no_grad would be reused for training, and the reverse.
        torch.clear_autocast_cache()
        self.callback(torch.clear_autocast_cache)
        self._keep_attributes(list(self._model.modules()))
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            self._keep_gradient(tensor)
            self._keep_device(tensor.device)
            if (storage := _storage(tensor)) is not None:
                self._uncopied[id(storage)] = storage
                self.callback(setattr, tensor, "data", tensor.data)
        # Batch normalisation writes to its statistics without declaring it.
        self.keep_values(self._model.buffers())
        return self

    def before(self, operator: Any, arguments: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
        """Save what this call is about to change, or what a backward pass through it would."""
        for value in arguments.values():
            if isinstance(value, torch.Generator):
                self.callback(value.set_state, value.get_state())
            elif isinstance(value, torch.device):
                self._keep_device(value)
        for tensor in tensors:
            self._keep_gradient(tensor)
            self._keep_device(tensor.device)
        for name in _written_by(operator):
            self.keep_values(tensors_in(arguments.get(name)))

    def keep_values(self, tensors: Iterable[Tensor]) -> None:
        """Copy those of the tensors that belong to the model, or are views of ones that do."""
        for tensor in tensors:
            if (storage := self._uncopied.pop(id(_storage(tensor)), None)) is not None:
                self.callback(_refill_storage, storage, storage.clone())

    def _keep_gradient(self, tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._leaves:
            self._leaves.add(id(tensor))
            self.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def _keep_device(self, device: torch.device) -> None:
        if device.type not in ("cpu", "meta") and device not in self._devices:
            self._devices.add(device)
            backend = torch.get_device_module(device)
            self.callback(backend.set_rng_state, backend.get_rng_state(device), device)

    def _keep_attributes(self, modules: Sequence[nn.Module]) -> None:
        """Save the modules' modes, buffers and caches, which only stay consistent when they are restored together."""
        saved: list[tuple[Any, Any]] = []
        for module in modules:
            for container in (vars(module), *vars(module).values()):
                if isinstance(container, dict) and type(container).__module__ in ("builtins", "collections"):
                    saved.append((container, dict(container) if container else ()))  # Most are tables of no hooks.
                elif type(container) is list:
                    saved.append((container, list(container)))
            if isinstance(module, torch.jit.ScriptModule):  # its attributes live in C++
                for name, buffer in module.named_buffers(recurse=False):
                    self.callback(setattr, module, name, buffer)
        self.callback(_refill_containers, saved)


@cache
def _written_by(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def refuse_uncountable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Counting FLOPs needs a torch.nn.Module, not {type(model).__name__}.")
    modules = list(model.modules())
    tensors = (tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values()))
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors if tensor is not None):
        raise UsageError("The model has lazy modules, which counting would initialise. Run it once, then count.")
    if any(vars(module).get("_is_fsdp_managed_module") for module in modules):
        raise UsageError("Counting would disturb the state of FSDP. Count the model before sharding it.")
    if any(type(module).__name__ == "AOTModule" for module in modules):
        # It keeps the graph of its first call for good, even one traced without gradients.
        raise UsageError("Counting would disturb AOT autograd. Count the model before wrapping it.")


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if ordinary and not tensor.is_meta else None


def _refill_storage(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    # Writing to the storage leaves version counters alone, so a graph that awaits backward stays valid.
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


def _refill_containers(saved: list[tuple[Any, Any]]) -> None:
    for container, contents in saved:
        container.clear()
        if contents:
            (container.extend if type(container) is list else container.update)(contents)
