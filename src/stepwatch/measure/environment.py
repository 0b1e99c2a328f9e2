"""The environment as a process that runs torch sees it."""

import sys

import msgspec
import torch

from stepwatch.measure.device import Device
from stepwatch.records.environment import Environment, host_environment

_LIBRARIES = ("timm", "torchvision", "transformers", "lightning", "accelerate", "mmengine")


def describe_environment(device: Device) -> Environment:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    if device.torch.type == "cuda":
        versions |= {"cuda": torch.version.cuda, "hip": torch.version.hip, "cudnn": torch.backends.cudnn.version()}
    return msgspec.structs.replace(
        host_environment(),
        torch=str(torch.__version__),
        threads=torch.get_num_threads(),
        device=str(device.torch),
        device_name=device.name(),
        device_memory_bytes=device.total_memory() if device.asynchronous else None,
        libraries={name: str(version) for name, version in versions.items() if version},
    )
