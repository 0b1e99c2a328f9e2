"""The best rate that a device can reach on dense matrix products: from its datasheet, or by trying."""

import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from stepwatch.records.flops import Peak

Arithmetic = Literal["float32", "tf32", "float16", "bfloat16"]
_COLUMNS = ("float32", "tf32", "float16", "bfloat16")

# TFLOP/s by the whole name that the driver reports, because a suffix (PCIe, NVL, Laptop, MIG) changes the figure.
# Rates are dense, half of the "with sparsity" headline, and accumulate in float32 as torch does: on GeForce cards
# that halves the float16 rate. None is arithmetic that the card has no units for, or for which no figure was found.
# The groups are by source. docs/gpu.md names the sources in full.
_TERAFLOPS: dict[tuple[str, ...], tuple[float | None, ...]] = {
    # Lightning
    ("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB"): (15.7, None, 125, None),
    ("Tesla V100-PCIE-16GB", "Tesla V100-PCIE-32GB"): (14, None, 112, None),
    ("Tesla V100S-PCIE-32GB",): (16.4, None, 130, None),
    ("Tesla T4",): (8.1, None, 65, None),
    ("A100-SXM4-40GB", "A100-SXM4-80GB", "A100-PCIE-40GB", "A100 80GB PCIe"): (19.5, 156, 312, 312),
    ("A10",): (31.2, 62.5, 125, 125),
    ("L4",): (30.3, 60, 121, 121),
    ("L40",): (90.5, 90.5, 181, 181),
    # Machine Learning Engineering
    ("L40S",): (91.6, 183, 362, 362),
    ("H100 80GB HBM3", "H200", "GH200 120GB", "GH200 480GB", "GH200 144G HBM3e"): (67, 494.5, 989.5, 989.5),
    ("H100 PCIe",): (51, 378, 756, 756),
    ("B200", "B300 SXM6 AC"): (80, 1125, 2250, 2250),
    ("GB200", "GB300"): (80, 1250, 2500, 2500),
    ("AMD Instinct MI250X",): (None, None, 191.5, 191.5),  # Of one of its two dies, which torch sees as a device.
    ("AMD Instinct MI300X", "AMD Instinct MI325X"): (163.4, 653.7, 1307.4, 1307.4),
    ("AMD Instinct MI355X",): (157.3, None, 2500, 2500),
    # torch
    ("AMD Instinct MI300A",): (122.6, 490.3, 980.6, 980.6),
    ("AMD Instinct MI350X",): (144.2, None, 2309.6, 2309.6),
    # gpumap
    ("A30",): (10.3, 82, 165, 165),
    ("A40",): (37.4, 74.8, 149.7, 149.7),
    ("RTX A4000",): (19.2, 38, 77, 77),
    ("RTX A5000",): (27.8, 56, 111, 111),
    ("RTX A6000",): (38.7, 77.4, 154.8, 154.8),
    ("RTX 4000 Ada Generation",): (27, 53, 107, 107),
    ("RTX 5000 Ada Generation",): (65, 131, 261, 261),
    ("RTX 6000 Ada Generation",): (91.1, 182, 364, 364),
    ("GeForce RTX 3070",): (20.3, 20.3, 40.6, 40.6),
    ("GeForce RTX 3080",): (29.8, 29.8, 59.5, 59.5),
    ("GeForce RTX 3090 Ti",): (40, 40, 80, 80),
    ("GeForce RTX 4070",): (29.1, 29.1, 58, 58),
    ("GeForce RTX 4070 Ti",): (40, 40, 80, 80),
    ("GeForce RTX 4080",): (49, 49, 97, 97),
    ("GeForce RTX 4090",): (82.6, 82.6, 165.2, 165.2),
    ("GeForce RTX 5070",): (31, 31, 62, 62),
    ("GeForce RTX 5070 Ti",): (44, 44, 88, 88),
    ("GeForce RTX 5080",): (56, 56, 113, 113),
    ("GeForce RTX 5090",): (104.8, 104.8, 209.5, 209.5),
    # nanochat and verl, for the 16-bit rates
    ("GeForce RTX 3090",): (35.6, 35.6, 71, 71),
    ("H100 NVL", "H200 NVL"): (60, 417.5, 835.5, 835.5),
    ("A800-SXM4-80GB", "A800 80GB PCIe"): (None, None, 312, 312),
    ("H800",): (None, None, 989, 989),
    ("H20",): (None, None, 148, 148),
    ("L20",): (None, None, 119.5, 119.5),
    # NeMo Automodel
    ("RTX PRO 6000 Blackwell Workstation Edition",): (None, None, 503.8, 503.8),
    ("RTX PRO 6000 Blackwell Max-Q Workstation Edition",): (None, None, 438.9, 438.9),
    # Full Stack Deep Learning
    ("A10G",): (35, 35, 70, 70),
}

_BUDGET_SEC = 0.3
_SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)


def datasheet_peak(device_name: str, arithmetic: Arithmetic) -> Peak | None:
    """The maker's dense peak for a card, by the name that its driver reports. None unless the name is known."""
    wanted = " ".join(device_name.lower().split()).removeprefix("nvidia ")
    for names, rates in _TERAFLOPS.items():
        if wanted in map(str.lower, names):
            rate = dict(zip(_COLUMNS, rates, strict=True)).get(arithmetic)
            return None if rate is None else Peak(rate * 1e12, "datasheet")
    return None


def measured_peak(device: torch.device, dtype: torch.dtype, synchronize: Callable[[], None]) -> Peak:
    """The best rate of square matrix products seen in a short while, under the current thread and TF32 settings."""
    paths = [_blas]
    if device.type == "cpu" and _onednn_takes(dtype):
        paths.append(_onednn)
    budget = _BUDGET_SEC / 2 if device.type == "cpu" else _BUDGET_SEC  # A card's clock takes longer to come up.
    rates = [_best_rate(path, device, dtype, synchronize, budget / len(paths)) for path in paths]
    return Peak(max(rates), "measured")


def _blas(left: Tensor, right: Tensor) -> Callable[[], object]:
    # Autocast leaves a product alone when it is given its output.
    return partial(torch.mm, left, right.T, out=torch.empty_like(left))


def _onednn(left: Tensor, right: Tensor) -> Callable[[], object]:
    """Convolutions run through oneDNN, which on some processors is much faster than the BLAS library."""
    return partial(torch.ops.aten.mkldnn_linear, left.to_mkldnn(), right.to_mkldnn())


def _onednn_takes(dtype: torch.dtype) -> bool:
    try:
        tiny = torch.ones(8, 8, dtype=dtype, device="cpu")
        _onednn(tiny, tiny)()
    except RuntimeError:  # not in this build, or not for this type on this processor
        return False
    return True


def _best_rate(
    path: Callable[[Tensor, Tensor], Callable[[], object]],
    device: torch.device,
    dtype: torch.dtype,
    synchronize: Callable[[], None],
    budget_sec: float,
) -> float:
    """Doubles the size while the time allows, then repeats the fastest size for the time that is left."""

    def prepare(size: int) -> Callable[[], object]:
        # A private generator spares the global one. Constants would flatter a chip that is limited by power.
        row = torch.randn(2, size, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
        matrix = torch.outer(row[0], row[1])
        return path(matrix, matrix.clone())

    def seconds(product: Callable[[], object]) -> float:
        synchronize()
        start = time.perf_counter()
        product()
        synchronize()
        return time.perf_counter() - start

    best, best_size, spent = 0.0, _SIZES[0], 0.0
    for size in _SIZES:
        product = prepare(size)
        took = min(seconds(product), seconds(product))
        spent += 2 * took  # Not the clock's time: each size may first load a kernel, which can take the whole budget.
        best, best_size = max((best, best_size), (2 * size**3 / took, size))
        # The next size takes eight times as long, runs twice, and may fall out of the cache.
        if spent + 24 * took > budget_sec:
            break
    product = prepare(best_size)
    deadline = time.perf_counter() + budget_sec - spent
    while time.perf_counter() < deadline:
        best = max(best, 2 * best_size**3 / seconds(product))
    return best
