"""Decides which module a cost belongs to, and adds the costs up.

Modules are found on the Python stack. Hooks would miss direct calls of `forward`, cannot be put on TorchScript,
and change which path some of torch's own layers take.
"""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from types import FrameType

import torch
from torch import nn

from stepwatch.measure.flops.formulas import Cost
from stepwatch.records.flops import FlopCount, ModuleFlops


class ModuleCounter:
    """The running count of one forward pass and, after `start_backward`, of its backward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = named_modules(model)
        self._names = {id(module): name for name, module in self._modules.items()}
        self._node_owners: dict[int, str] = {}  # by the autograd node's sequence number
        self._forward: Counter[str] = Counter()
        self._backward: Counter[str] | None = None
        self._activations = self._in_convolutions = 0
        self._uncounted: Counter[str] = Counter()
        for module in self._modules.values():
            self._uncounted.update(_undispatched(module))

    def start_backward(self) -> None:
        self._backward = Counter()

    def add(self, operator: str, cost: Cost | None) -> None:
        """Bill the operator that is running now, or list it as uncounted when its cost is unknown."""
        node = torch._C._current_autograd_node()
        repeated = node is not None and self._recomputing()
        if node is None or repeated:
            owner = self._running_module()
            # Autograd made this operator's node, if it has one, just before running it.
            self._node_owners.setdefault(torch.autograd._get_sequence_nr() - 1, owner)
        else:
            owner = self._node_owners.get(node._sequence_nr(), "")
        if repeated:
            return
        if cost is None:
            self._uncounted[operator] += 1
            return
        flops = self._forward if self._backward is None else self._backward
        for name in _lineage(owner):
            flops[name] += 2 * cost.macs
        if "conv" in operator or "rnn" in operator or isinstance(self._modules.get(owner), torch.nn.RNNBase):
            self._in_convolutions += 2 * cost.macs
        if node is None:
            self._activations += cost.activations

    def result(self) -> FlopCount:
        backward = self._backward
        rows = module_rows(self._modules, self._forward, backward)
        whole, uncounted = rows[0], dict(self._uncounted)
        return FlopCount(
            whole.forward, whole.backward, self._activations, whole.parameters, rows, uncounted, self._in_convolutions
        )

    def _running_module(self) -> str:
        for frame in _frames():
            if frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._names:
                return self._names[id(frame.f_locals["self"])]
        return ""

    def _recomputing(self) -> bool:
        """Whether the backward pass that is under way is repeating a part of forward."""
        # Our own backward pass builds no graph, so whoever turns gradients on inside it is replaying forward.
        if self._backward is not None and torch.is_grad_enabled():
            return True
        for frame in _frames():
            if frame.f_code.co_name == "_engine_run_backward":
                return False
            if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                return True
        return False


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that get a row, under the names that they would have without torch.compile."""
    found: dict[str, nn.Module] = {}
    scripted: set[str] = set()
    for path, module in model.named_modules():
        name = ".".join(part for part in path.split(".") if part != "_orig_mod")
        # Calls inside TorchScript cannot be seen, and a row of zeros would be wrong.
        if scripted.isdisjoint(_lineage(name)):
            found[name] = module
            if isinstance(module, torch.jit.ScriptModule):
                scripted.add(name)
    return found


def module_rows(
    modules: Mapping[str, nn.Module], forward: Mapping[str, int], backward: Mapping[str, int] | None = None
) -> list[ModuleFlops]:
    sizes: dict[int, dict[int, int]] = {}

    def sizes_in(module: nn.Module) -> dict[int, int]:
        """Each parameter's, by id. `parameters()` would walk a layer again for each module around it."""
        if id(module) not in sizes:
            sizes[id(module)] = found = {id(p): p.numel() for p in module._parameters.values() if p is not None}
            for child in module.children():
                found |= sizes_in(child)
        return sizes[id(module)]

    rows = []
    for name, module in modules.items():
        parameters, backward_flops = sum(sizes_in(module).values()), None if backward is None else backward[name]
        rows.append(ModuleFlops(name, _kind(module), parameters, forward[name], backward_flops))
    return rows


def _kind(module: nn.Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def _undispatched(module: nn.Module) -> list[str]:
    """Convolutions that torch.jit.optimize_for_inference has turned into direct calls, which nothing can observe."""
    if not isinstance(module, torch.jit.ScriptModule) or not module._c._has_method("forward"):
        return []
    graph = module.inlined_graph  # its nodes are valid only while it is held
    return [node.kind() for node in graph.findAllNodes("prim::mkldnn_convolution")]  # type: ignore[attr-defined]


def _lineage(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _frames() -> Iterator[FrameType]:
    """The callers' frames, innermost first, as far out as the start of the count."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != __package__:
        caller = frame.f_back
        yield frame
        frame = caller
