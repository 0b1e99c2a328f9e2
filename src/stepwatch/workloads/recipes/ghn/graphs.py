"""A network's computation graph, read from its code with torch.fx. The network is neither run nor changed."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

import stepwatch as sw

PRIMITIVES = (
    *("max_pool", "avg_pool", "sep_conv", "dil_conv", "conv", "cse", "sum"),
    *("concat", "input", "bias", "bn", "ln", "glob_avg"),
)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
_NORMS = (*BATCH_NORMS, nn.GroupNorm, nn.LayerNorm)
_POOLS = {nn.MaxPool2d: "max_pool", nn.AvgPool2d: "avg_pool"}
_GLOBAL_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
_JOINS = {"add": "sum", "iadd": "sum", "cat": "concat", "concat": "concat", "mul": "cse", "imul": "cse"}
_SUPPORTED = "Weights can be predicted for Conv2d, Linear, BatchNorm, GroupNorm and LayerNorm"


@dataclass
class Node:
    primitive: str
    inputs: list[int]
    shape: tuple[int, ...] | None = None
    """Out channels, in channels, height and width."""
    targets: dict[str, tuple[str, torch.Size]] = field(default_factory=dict)
    """The parameters to predict from this node, by name: each one's role (kernel, scale or bias) and shape."""
    is_head: bool = False
    """Whether it belongs to a layer whose output no other kernel reads."""


class Graph:
    """The nodes are in topological order."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        distances = np.full((len(nodes), len(nodes)), np.inf, np.float32)
        self.depths: list[int] = []
        for number, node in enumerate(nodes):
            if node.inputs:
                distances[number] = distances[node.inputs].min(axis=0) + 1
            distances[number, number] = 0
            self.depths.append(max((self.depths[source] + 1 for source in node.inputs), default=0))
        self.distances: Tensor = torch.from_numpy(distances)
        """[v, u] is the length of the shortest path from u to v, and infinite where there is none."""
        kernels = [number for number, node in enumerate(nodes) if node.primitive.endswith("conv")]
        for number, node in enumerate(nodes):
            node.is_head = not any(0 < distances[kernel, number] < np.inf for kernel in kernels)


def extract_graph(model: nn.Module) -> Graph:
    """Activations, reshapes and other operations that have no primitive are bridged."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    _refuse_unsupported(model)
    nodes = [Node("input", [])]
    sources: dict[fx.Node, list[int]] = {}
    for call in _trace(model).nodes:
        operands = [sources[operand] for operand in call.all_input_nodes if sources[operand]]
        inputs = sorted({number for operand in operands for number in operand})
        if call.op == "placeholder":
            inputs = [0]
        elif call.target in ("size", "dim", getattr):  # A shape carries no data.
            inputs = []
        if call.op == "call_module":
            made = _layer(model.get_submodule(str(call.target)), names)
        else:
            made = _function(call, joins=len(operands) > 1 and len(inputs) > 1)
        for node in made:
            node.inputs, inputs = inputs, [len(nodes)]
            nodes.append(node)
        sources[call] = inputs
    for name in names.values():
        raise sw.UsageError(f"{name} cannot be predicted, as forward never calls its layer. Remove it, or call it.")
    return Graph(nodes)


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Libraries subclass these, as timm does for padding."""
        return isinstance(module, (nn.Conv2d, nn.Linear, *_NORMS)) or super().is_leaf_module(module, name)


def _trace(model: nn.Module) -> fx.Graph:
    with keeping_modes(model):
        model.train()  # Auxiliary heads run only then.
        try:
            return _Tracer().trace(copy.copy(model))  # The tracer leaves constants on its root.
        except Exception as error:
            raise sw.UsageError(
                f"torch.fx cannot read {type(model).__name__}.forward: {error}. It must not branch on its input."
            ) from None


def _refuse_unsupported(model: nn.Module) -> None:
    for path, module in model.named_modules():
        known = ("weight", "bias") if isinstance(module, (nn.Conv2d, nn.Linear, *_NORMS)) else ()
        for name, parameter in module.named_parameters(prefix=path, recurse=False):
            kind = type(module).__name__
            if nn.parameter.is_lazy(parameter):
                raise sw.UsageError(f"{name} of a {kind} has no shape yet. Run one batch through the model first.")
            if name.rpartition(".")[2] not in known or (isinstance(module, _NORMS) and parameter.ndim > 1):
                raise sw.UsageError(f"Unsupported layer {kind}, which holds {name}. {_SUPPORTED} over channels.")


def _layer(module: Any, unclaimed: dict[int, str]) -> list[Node]:
    """A layer that is called again gives nodes again, but only its first ones predict its parameters."""

    def claim(parameter: Tensor | None, role: str) -> dict[str, tuple[str, torch.Size]]:
        if parameter is None or id(parameter) not in unclaimed:
            return {}
        return {unclaimed.pop(id(parameter)): (role, parameter.shape)}

    if isinstance(module, nn.Conv2d | nn.Linear):
        primitive = "conv"
        if isinstance(module, nn.Conv2d) and module.groups > 1:
            primitive = "dil_conv" if max(module.dilation) > 1 else "sep_conv"
        nodes = [Node(primitive, [], _padded(module.weight), claim(module.weight, "kernel"))]
        if module.bias is not None:
            nodes.append(Node("bias", [], _padded(module.bias), claim(module.bias, "bias")))
        return nodes
    if isinstance(module, _NORMS):
        shape = None if module.weight is None else _padded(module.weight)
        targets = claim(module.weight, "scale") | claim(module.bias, "bias")
        return [Node("bn" if isinstance(module, BATCH_NORMS) else "ln", [], shape, targets)]
    if type(module) in _POOLS:
        return [_pool(_POOLS[type(module)], module.kernel_size)]
    return [Node("glob_avg", [])] if isinstance(module, _GLOBAL_POOLS) else []


def _function(call: fx.Node, *, joins: bool) -> list[Node]:
    if call.op not in ("call_function", "call_method"):
        return []
    name = getattr(call.target, "__name__", str(call.target)).rstrip("_")
    if joins and name in _JOINS:
        return [Node(_JOINS[name], [])]
    if name in ("max_pool2d", "avg_pool2d"):
        return [_pool(name.removesuffix("2d"), call.args[1] if call.args[1:] else call.kwargs["kernel_size"])]
    axes = call.args[1] if call.args[1:] else call.kwargs.get("dim")
    over_plane = name == "mean" and isinstance(axes, list | tuple) and set(axes) in ({2, 3}, {-2, -1})
    return [Node("glob_avg", [])] if over_plane or name in ("adaptive_avg_pool2d", "adaptive_max_pool2d") else []


def _pool(primitive: str, kernel: Any) -> Node:
    sides = (*kernel, *kernel)[:2] if isinstance(kernel, list | tuple) else (kernel, kernel)
    if not all(isinstance(side, int) for side in sides):  # As in avg_pool2d(x, x.size(3)).
        return Node("glob_avg", [])
    return Node(primitive, [], (1, 1, *sides))


def _padded(parameter: Tensor) -> tuple[int, ...]:
    return (*parameter.shape, 1, 1, 1)[:4]
