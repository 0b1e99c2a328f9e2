"""Taking the fingerprint of a few steps."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy
import torch
from torch import Tensor

from stepwatch.measure.autograd_graph import nodes_behind
from stepwatch.measure.pytree import children_of, tensors_in
from stepwatch.records.fingerprint import Fingerprint, Sample

_SAMPLED_ELEMENTS = 2048


@dataclass
class _Trained:
    parameters: list[Tensor]
    start: list[Tensor]
    start_digest: bytes
    gradients: list[Tensor] | None = None
    after_first: list[Tensor] | None = None
    with_gradient: set[int] = field(default_factory=set)


class Fingerprinter:
    def __init__(self) -> None:
        self._by_optimizer: dict[int, _Trained] = {}
        self._digest, self._batches = hashlib.sha256(), hashlib.sha256()
        self._losses: list[float] = []
        self._outputs: list[Sample] = []
        self._saw_output = False
        self._draws: list[str] = []
        self._dropout_rates: list[float] | None = None
        self._rounding = torch.finfo(torch.float32).eps
        self._start: list[Sample] = []

    def add_batch(self, batch: Any) -> None:
        for tensor in tensors_in(batch):
            self._batches.update(_bits(tensor))

    def add_loss(self, loss: float) -> None:
        self._losses.append(loss)

    def add_draws(self, states: object, dropout_rates: list[float] | None) -> None:
        self._draws.append(hashlib.sha256(repr(states).encode()).hexdigest()[:16])
        self._dropout_rates = dropout_rates

    def note_precision(self, results: Sequence[Any]) -> None:
        """Autocast may be on for a part of a model only, so the types are read off the graph."""
        types = {each.dtype for node in nodes_behind(results) for each in node._input_metadata}
        types |= {each.dtype for each in tensors_in(results)}
        self._rounding = max([self._rounding, *(torch.finfo(each).eps for each in types if each.is_floating_point)])

    def note_start(self, weights: Iterable[Tensor]) -> None:
        """For steps that train nothing."""
        self._start = [_sample(_sampled(each), each) for each in weights if not torch.nn.parameter.is_lazy(each)]

    def add_output(self, output: Any) -> None:
        if isinstance(output, numpy.ndarray | numpy.generic | list | float | int):
            with suppress(TypeError, ValueError, RuntimeError):  # Not numbers, or not of one shape.
                output = output if next(tensors_in(output), None) is not None else torch.as_tensor(output)
        if isinstance(output, Tensor):
            self._digest.update(_bits(output))
            self._outputs += [_sample(_sampled(output), output)] if _is_real(output) else []
        elif isinstance(output, str):
            self._digest.update(output.encode(errors="replace"))
        self._saw_output |= isinstance(output, Tensor | str)
        for child in children_of(output):
            self.add_output(child)

    def note_weights(self, optimizer: Any) -> None:
        if id(optimizer) not in self._by_optimizer:
            groups = optimizer.param_groups
            parameters = [each for group in groups for each in group["params"] if not torch.nn.parameter.is_lazy(each)]
            self._by_optimizer[id(optimizer)] = _Trained(
                parameters, list(map(_sampled, parameters)), digest_of(parameters)
            )

    def before_update(self, optimizer: Any) -> None:
        """Gradients are read here, because some optimizers write over them."""
        self.note_weights(optimizer)
        trained = self._by_optimizer[id(optimizer)]
        trained.with_gradient |= {number for number, each in enumerate(trained.parameters) if each.grad is not None}
        if not (trained.gradients or trained.after_first) and any(
            parameter.grad is not None for parameter in trained.parameters
        ):
            trained.gradients = [
                torch.zeros_like(start) if parameter.grad is None else _sampled(parameter.grad)
                for parameter, start in zip(trained.parameters, trained.start, strict=True)
            ]

    def after_update(self, optimizer: Any) -> None:
        self.before_update(optimizer)  # With a closure, there were no gradients until now.
        trained = self._by_optimizer[id(optimizer)]
        trained.after_first = trained.after_first or list(map(_sampled, trained.parameters))

    def finish(
        self, buffers: Iterable[Tensor], *, draws_random_numbers: bool, names: Mapping[int, str] | None = None
    ) -> Fingerprint:
        """`names` are those of the models' weights, by id."""
        names = names or {}
        held = {id(each) for trained in self._by_optimizer.values() for each in trained.parameters}
        found = Fingerprint(
            digest="",
            batches=self._batches.hexdigest(),
            draws_random_numbers=draws_random_numbers,
            losses=[loss if math.isfinite(loss) else None for loss in self._losses],
            outputs=self._outputs,
            is_blank=not self._saw_output,
            start=list(self._start),
            frozen=[name for key, name in names.items() if key not in held],
            draws=self._draws,
            dropout_rates=self._dropout_rates,
            rounding=self._rounding,
        )
        self._digest.update(repr(self._losses).encode())
        for trained in self._by_optimizer.values():
            self._digest.update(weights := digest_of(trained.parameters))
            found.is_blank &= weights == trained.start_digest
            for number, (parameter, start) in enumerate(zip(trained.parameters, trained.start, strict=True)):
                gradient = trained.gradients[number] if trained.gradients else torch.zeros_like(start)
                found.names.append(names.get(id(parameter), f"parameter {len(found.names) + 1}"))
                found.start.append(_sample(start, parameter))
                found.gets_gradient.append(number in trained.with_gradient)
                found.gradients.append(_sample(gradient, parameter))
                found.first_update.append(_sample((trained.after_first or trained.start)[number] - start, parameter))
                found.whole_update.append(_sample(_sampled(parameter) - start, parameter))
        for buffer in buffers:
            self._digest.update(_bits(buffer))
            found.buffers += [_sample(_sampled(buffer), buffer)] if _is_real(buffer) else []
        found.digest = self._digest.hexdigest()
        return found


def digest_of(tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_bits(tensor))
    return digest.digest()


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _flat(tensor: Tensor) -> Tensor:
    """A tensor's values in the order of its indices, whatever its layout in memory."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # A sharded tensor: each rank takes the fingerprint of its own part.
        tensor = tensor.to_local()
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def _bits(tensor: Tensor) -> Any:
    flat = _flat(tensor).cpu()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy() if flat.numel() else b""


def _sampled(tensor: Tensor) -> Tensor:
    flat = _flat(tensor)
    chosen = flat if len(flat) <= _SAMPLED_ELEMENTS else flat[_places(len(flat)).to(flat.device)]
    return chosen.to("cpu", copy=True).double()


@lru_cache(maxsize=1024)
def _places(size: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.randint(size, (_SAMPLED_ELEMENTS,), generator=torch.Generator().manual_seed(size), device="cpu")


def _sample(values: Tensor, source: Tensor) -> Sample:
    return Sample(values.float().numpy().tobytes(), source.numel())
