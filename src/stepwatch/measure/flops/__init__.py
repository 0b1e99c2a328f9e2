"""Counts the FLOPs in a model's matrix products and convolutions, forward and backward."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from stepwatch.measure.flops.attribution import ModuleCounter, module_rows
from stepwatch.measure.flops.dispatch_mode import CountingMode
from stepwatch.measure.flops.formulas import may_be_heavy
from stepwatch.measure.flops.restore import StateRestorer, refuse_uncountable
from stepwatch.measure.pytree import tensors_in
from stepwatch.records.errors import UsageError, choose, require
from stepwatch.records.flops import FlopCount

T = TypeVar("T")
_META = torch.device("meta")


def count_flops(model: nn.Module, /, *inputs: object, backward: bool = False, **keyword_inputs: object) -> FlopCount:
    """Count the FLOPs of `model(*inputs, **keyword_inputs)` and, if asked, of a backward pass from all its outputs.

    Matrix products and convolutions count, at two FLOPs per multiply-accumulate. The model runs once, in the mode
    that it is in; it, the inputs and the random state are left as they were.
    """

    def call() -> object:
        args, kwargs = tree_map_only(Tensor, _detached_copy, (inputs, keyword_inputs))
        return model(*args, **kwargs)

    return count_call(model, call, backward=backward)


def count_call(model: nn.Module, call: Callable[[], object], *, backward: bool, restore: bool = True) -> FlopCount:
    """Count whatever `call()` runs and, if asked, a backward pass from the tensors that it returns.

    Modules are named relative to `model`. Work outside it appears only in the totals. Restoring its state takes a
    third of the time, which a model that will not be used again can do without.
    """
    if not restore:
        refuse_uncountable(model)
    keeper: Any = StateRestorer(model) if restore else nullcontext()
    with torch.inference_mode(False), torch.set_grad_enabled(backward), keeper as restorer:
        counter = ModuleCounter(model)
        with _eager_and_unfused(), CountingMode(counter, restorer):
            output = call()
            if backward:
                counter.start_backward()
                _backpropagate(output)
    return counter.result()


@contextmanager
def _eager_and_unfused() -> Iterator[None]:
    """Keep the work in ordinary operators, called from their own modules, on this thread."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # Left to itself, the compiler meets our dispatch mode and marks the model's code as never to be compiled.
        with torch.compiler.set_stance("force_eager"), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _detached_copy(tensor: Tensor) -> Tensor:
    """A copy that the model may overwrite, and where backward stops short of the caller's graph."""
    copy = tensor.detach().clone()
    return copy.requires_grad_().clone() if tensor.requires_grad else copy


def _backpropagate(output: object) -> None:
    tensors = list(tensors_in(output))
    if not tensors:
        raise UsageError(
            f"Cannot count backward: found no tensor in the result, a {type(output).__name__}."
            " Return a tensor, or a tuple, list, dict or dataclass of tensors."
        )
    roots = [tensor for tensor in tensors if tensor.requires_grad]
    if roots:
        # Not autograd.grad, which reentrant checkpointing refuses. The restorer puts the old gradients back.
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


def without_weights(build: Callable[[], T], count: Callable[[T, torch.device], FlopCount]) -> FlopCount | None:
    """Build on the meta device and return `count(built, meta)`, or None if the model cannot run that way.

    `build` may be called twice. Every error gives None: one that is not about the meta device comes back, with
    its own traceback, when the caller builds the model for real.
    """
    for construct in (_all_on_meta, _parameters_on_meta):
        # With no model it still restores the random state, which the real build is going to draw from.
        with StateRestorer(nn.Module()), warnings.catch_warnings(action="ignore"):
            try:
                return count(construct(build), _META)
            except Exception:
                continue
    return None


def _all_on_meta(build: Callable[[], T]) -> T:
    with _META:
        return build()


def _parameters_on_meta(build: Callable[[], T]) -> T:
    """Build with only the parameters on the meta device, for constructors that read values from small tensors."""
    # Tied weights must get one replacement. The keys are weak so that each original is freed at once.
    replacements = WeakIdKeyDictionary()

    def replace(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            return parameter
        return replacements.setdefault(parameter, nn.Parameter(parameter.detach().to(_META), parameter.requires_grad))

    buffers: list[tuple[nn.Module, str]] = []

    def note(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        buffers.append((module, name))

    with (
        registry.register_module_parameter_registration_hook(replace),  # type: ignore[arg-type]
        registry.register_module_buffer_registration_hook(note),
    ):
        built = build()
    for module, name in buffers:
        if (buffer := module._buffers.get(name)) is not None:
            module._buffers[name] = buffer.to(_META)
    return built


def count_with(library: str, model: nn.Module, inputs: tuple[object, ...]) -> FlopCount:
    """The forward count of "fvcore" or "deepspeed", to compare with published figures. `forward` is twice its MACs."""
    library = choose("FLOP counter", library, _COUNTERS)
    require(library, f"Profiling with {library}")
    with StateRestorer(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return _COUNTERS[library](model, inputs)


def _fvcore(model: nn.Module, inputs: tuple[object, ...]) -> FlopCount:
    from fvcore.nn import ActivationCountAnalysis, FlopCountAnalysis

    macs, activations = FlopCountAnalysis(model, inputs), ActivationCountAnalysis(model, inputs)
    for analysis in (macs, activations):
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    modules, by_module = dict(model.named_modules()), macs.by_module()
    rows = module_rows(modules, {name: round(2 * by_module[name]) for name in modules})
    skipped = {name: calls for name, calls in macs.unsupported_ops().items() if may_be_heavy(name)}
    return FlopCount(rows[0].forward, None, int(activations.total()), rows[0].parameters, rows, skipped)


def _deepspeed(model: nn.Module, inputs: tuple[object, ...]) -> FlopCount:
    from deepspeed.profiling.flops_profiler import FlopsProfiler
    from deepspeed.profiling.flops_profiler.profiler import get_module_macs

    profiler = FlopsProfiler(model)
    profiler.start_profile()
    try:
        model(*inputs)
        modules = dict(model.named_modules())
        rows = module_rows(modules, {name: round(2 * get_module_macs(each)) for name, each in modules.items()})
    finally:
        profiler.end_profile()  # it has replaced functions all over torch
    return FlopCount(rows[0].forward, None, None, rows[0].parameters, rows)


_COUNTERS = {"fvcore": _fvcore, "deepspeed": _deepspeed}
