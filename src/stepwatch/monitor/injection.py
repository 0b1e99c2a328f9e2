"""Applying settings to a script that knows nothing of them. What the script chose for itself is left alone."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import nn

from stepwatch.measure.device import find_device
from stepwatch.measure.environment import describe_environment
from stepwatch.records.errors import UsageError, warn
from stepwatch.records.settings import FACTS, Settings
from stepwatch.transforms import transform_class, transforms_for
from stepwatch.transforms.base import Transform

_SCRIPT_SETTINGS = [name for name, facts in FACTS.items() if facts.scripts and facts.transform]


class Injection:
    """Hands a script's models, loaders and optimizers to the transforms, for as long as the process lasts.

    It wraps nothing: the table of patches calls `call`, `loader` and `before_update`.
    """

    def __init__(self, settings: Settings) -> None:
        self.on_model: Callable[[nn.Module], None] = lambda model: None
        """Called when the script first calls a model that has weights."""
        self.arithmetic = torch.float32
        """The type that the script's own code has its matrix products run in."""
        self.training_loader: Any = None
        """The first loader that was read with gradients on."""
        self.settings, self._switches = settings, ExitStack()
        self._asked: set[str] = set()
        """The settings that the script named to `stepwatch.apply`."""
        self._tuned_on: list[Settings] = []
        self._transforms: dict[str, Transform] = {}
        self._switch_on(settings.changes(), renewed=_SCRIPT_SETTINGS)
        self._thread = threading.local()
        self._models: dict[int, tuple[weakref.ref[nn.Module], str | None]] = {}
        """By id, each module that was called, and its type of device; None for one without weights."""
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, settings: Settings) -> None:
        """Also apply what the script itself asks for. A setting that is already in force keeps its value."""
        in_force, asked = self.settings.changes(), settings.changes()
        new = {name: value for name, value in asked.items() if name not in in_force}
        if new and _an_optimizer_was_built():
            raise UsageError("stepwatch.apply came after an optimizer was built. Move it to the top of the script.")
        for name in (name for name in asked if name in in_force and asked[name] != in_force[name]):
            warn(f"{name} = {in_force[name]} is in force already, and apply does not change it to {asked[name]}.")
        self.settings = self.settings.replace(**new)
        for transform in transforms_for(self.settings, new):
            transform.check()
        for transform in self._transforms.values():  # One setting may be another's limit.
            transform.settings = self.settings
        self._switch_on(new, renewed=new)
        self._asked |= asked.keys()
        if new:
            self.check_hardware_of(settings)

    def check_hardware_of(self, settings: Settings) -> None:
        """Warn once, when a model shows the device, if these were tuned on other hardware."""
        self._tuned_on += [settings] if settings.tuned_on else []

    def _switch_on(self, names: Iterable[str], renewed: Iterable[str]) -> None:
        for transform in transforms_for(self.settings, names):
            transform.switch_on(self._switches)
        # They are made once the switches are set, so that any later change is the script's.
        self._transforms |= {each.name: each for each in transforms_for(self.settings, renewed)}
        self._active = [each for name, each in self._transforms.items() if name in self.settings.changes()]
        around_calls = [each for each in self._active if each.overrides(Transform.script_call)]
        # Innermost first. A compiler must be innermost, because it calls the module itself.
        self._around_calls = sorted(around_calls, key=lambda each: not FACTS[each.name].compiler)

    def chosen(self) -> set[str]:
        """The settings that the script has been seen to choose for itself."""
        seen = {name for name, each in self._transforms.items() if each.chosen or each.chosen_in_process()}
        return seen | self._asked

    def models(self) -> list[nn.Module]:
        """Those with weights that the script has called."""
        called = (reference() for reference, device_type in list(self._models.values()) if device_type)
        return [model for model in called if model is not None]

    def call(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make a call of any module. Only the outermost is changed."""
        thread = self._thread
        if getattr(thread, "inside", False):
            return original(module, *args, **kwargs)
        thread.inside = True
        try:
            if not self._meet(module):
                return original(module, *args, **kwargs)
            call = functools.partial(_call_unchanged, original)
            for transform in self._around_calls:
                call = functools.partial(transform.script_call, call)
            return call(module, args, kwargs)
        finally:
            thread.inside = False

    def _meet(self, module: nn.Module) -> bool:
        """Take note of an outermost call, and say whether transforms may change it."""
        # In backward, a call repeats a part of forward, and must repeat it as it was.
        if torch._C._current_graph_task_id() != -1 or torch.jit.is_tracing():
            return False
        key = id(module)
        if key not in self._models:
            first = next(module.parameters(), None)
            reference = weakref.ref(module, lambda _: self._models.pop(key, None))
            self._models[key] = reference, None if first is None else first.device.type
            if first is not None:
                if first.is_floating_point() and first.dtype != torch.float32:
                    self._note_arithmetic(first.dtype)
                for transform in self._transforms.values():
                    transform.chosen |= transform.chosen_in_model(module)
                self.on_model(module)
                while self._tuned_on:
                    _check_hardware(self._tuned_on.pop(), first.device)
                for transform in self._active:
                    transform.script_model(module)
        _, device_type = self._models[key]
        if device_type is not None and torch.is_autocast_enabled(device_type):
            self._note_arithmetic(torch.get_autocast_dtype(device_type))
        return device_type is not None

    def _note_arithmetic(self, dtype: torch.dtype) -> None:
        self.arithmetic = dtype
        self._transforms["precision"].chosen = True

    def loader(self, loader: Any) -> Any:
        """The loader to read in place of the script's: a changed copy, if trials covered its kind of data set."""
        if self.training_loader is None and torch.is_grad_enabled():
            self.training_loader = loader
            for transform in self._transforms.values():
                transform.chosen |= transform.chosen_in_loader(loader)
            if self.settings.loader_workers not in (None, loader.num_workers) and loader.num_workers:
                own = f"the script has set num_workers={loader.num_workers}. Change that in the script"
                self._transforms["loader_workers"].step_aside(own)
        is_covered = self.covers(loader)
        if torch.utils.data.get_worker_info() is None:  # A worker cannot have workers.
            for transform in self._active:
                if is_covered or transform.covers_every_loader:
                    loader = transform.script_loader(loader)
        return loader

    def covers(self, loader: Any) -> bool:
        """Whether it reads the kind of data set that is trained on. A copy would start persistent workers again."""
        is_same_kind = self.training_loader is not None and type(loader.dataset) is type(self.training_loader.dataset)
        return is_same_kind and not loader.persistent_workers

    def before_update(self, optimizer: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            for transform in self._transforms.values():
                transform.chosen |= transform.chosen_in_optimizer(optimizer)
            for transform in self._active:
                transform.script_optimizer(optimizer)

    HIDDEN: ClassVar[list[tuple[Callable[..., Any], bool]]]
    """The functions that a script's own torch.compile must not compile, and whether that goes for their callees."""


def _call_unchanged(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    return original(module, *args, **kwargs)


Injection.HIDDEN = [
    *((function, True) for function in (Injection._meet, Injection.loader, Injection.before_update)),
    *((function, False) for function in (Injection.call, _call_unchanged)),
    *((transform_class(name).script_call, False) for name in _SCRIPT_SETTINGS),
]


def inject(settings: Settings) -> Injection:
    """The Injection for a watched script, which is warned once if the settings were tuned on other hardware."""
    injection = Injection(settings)
    injection.check_hardware_of(settings)
    return injection


def _check_hardware(settings: Settings, device: torch.device) -> None:
    if warning := settings.hardware_warning(describe_environment(find_device(device)).hardware):
        warn(warning)


def _an_optimizer_was_built(kind: type = torch.optim.Optimizer) -> bool:
    """torch wraps a class's `step` for its first instance, and that is when the table of patches reaches it."""
    return hasattr(vars(kind).get("step"), "hooked") or any(map(_an_optimizer_was_built, kind.__subclasses__()))
