"""The settings that are global to torch: applied for a while, then put back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepwatch.engine.allocator import keeping_freed_memory
from stepwatch.engine.onednn import products_through_onednn
from stepwatch.records.errors import UsageError
from stepwatch.records.settings import Settings

_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
# The profiling executor, fusion on a GPU, and the tensor-expression fuser.
_FUSERS = {"te": (True, True, True), "old": (False, True, False), "none": (True, False, False)}


@contextmanager
def global_switches(settings: Settings) -> Iterator[None]:
    """Touches only what `settings` sets."""
    with ExitStack() as undo:

        def assign(owner: Any, name: str, value: bool) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if settings.tf32 is not None:
            assign(torch.backends.cuda.matmul, "allow_tf32", settings.tf32)
            assign(torch.backends.cudnn, "allow_tf32", settings.tf32)
            if torch.xpu.is_available():
                assign(torch.backends.mkldnn, "allow_tf32", settings.tf32)
        if settings.cudnn_benchmark is not None:
            assign(torch.backends.cudnn, "benchmark", settings.cudnn_benchmark)
        if settings.threads is not None:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)
        if settings.flush_denormal and torch.set_flush_denormal(True):
            undo.callback(torch.set_flush_denormal, False)
        if settings.attention is not None:
            undo.enter_context(_preferring(settings.attention))
        if settings.allocator is not None:
            undo.enter_context(keeping_freed_memory(huge_pages=settings.allocator == "huge-pages"))
        if settings.onednn_linear:
            undo.enter_context(products_through_onednn())
        if settings.fuser is not None:
            _choose_fuser(settings.fuser, undo)
        yield


def uses_tf32(device: torch.device) -> dict[str, bool]:
    """Whether float32 matrix products and convolutions run as TF32 now."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        allowed = device.type == "xpu" and bool(torch.backends.mkldnn.allow_tf32)
        return {"matmul": False, "convolution": allowed}
    # Unlike `allow_tf32`, these can be read whichever of torch's two spellings the user's code set.
    return {
        "matmul": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "convolution": torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
    }


def _preferring(kernel: str) -> AbstractContextManager[Any]:
    """The others stay as fallbacks, for the shapes and masks that this one refuses."""
    others = [] if kernel == "math" else [backend for name, backend in _ATTENTION.items() if name != kernel]
    return sdpa_kernel([_ATTENTION[kernel], *others], set_priority=True)


def _choose_fuser(name: str, undo: ExitStack) -> None:
    if name not in _FUSERS:
        raise UsageError("torch no longer has nvFuser for TorchScript. Use --fuser te, or --torchcompile.")
    jit: Any = torch._C
    profiling, on_gpu, tensor_expressions = _FUSERS[name]
    undo.callback(jit._jit_set_profiling_executor, jit._jit_set_profiling_executor(profiling))
    undo.callback(jit._jit_set_profiling_mode, jit._jit_set_profiling_mode(profiling))
    undo.callback(jit._jit_override_can_fuse_on_gpu, jit._jit_can_fuse_on_gpu())
    jit._jit_override_can_fuse_on_gpu(on_gpu)
    undo.callback(jit._jit_set_texpr_fuser_enabled, jit._jit_texpr_fuser_enabled())
    jit._jit_set_texpr_fuser_enabled(tensor_expressions)
