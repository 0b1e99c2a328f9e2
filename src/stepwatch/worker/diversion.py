"""Keeping a trial's checkpoints from the real ones: they are written, read back and renamed in a scratch folder."""

import builtins
import functools
import hashlib
import io
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from stepwatch.records.trials import LITTER

_SUFFIXES = {".pt", ".pth", ".ckpt", ".safetensors"}
_CLOCK_TICK = 0.02  # Files get their times from a coarser clock.
_FOLDER = re.compile(r"checkpoint-\d+")  # transformers would resume from what a trial left in one.
_RUN_FOLDER = re.compile(r"version_\d+")  # Lightning's. Loggers that are not in Python write there, so it must be real.


class _Overlay:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._moved: dict[str, str] = {}
        self._started = time.time() - _CLOCK_TICK
        named = filter(None, map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")))
        self._caches = [
            scratch,
            Path.home() / ".cache",
            Path("/proc"),
            Path("/dev/fd"),
            *map(Path, ("/dev/stdout", "/dev/stderr")),
            *map(Path, named),
        ]

    def to_read(self, path: Any) -> Any:
        return self._moved.get(_absolute(path), path) if _is_path(path) else path

    def to_write(self, path: Any) -> Any:
        if not _is_path(path) or Path(real := _absolute(path)).is_relative_to(self._scratch):
            return path
        name = hashlib.sha256(os.fsencode(real)).hexdigest()[:16] + Path(real).suffix
        return self._moved.setdefault(real, str(self._scratch / name))

    def guards(self, path: Any) -> bool:
        """Whatever is named like a checkpoint, and any file that was there before the trial."""
        if not _is_path(path) or self._is_cached(path := os.fsdecode(path)):
            return False
        if self.to_read(path) is not path or not _SUFFIXES.isdisjoint(Path(path).suffixes):
            return True
        with suppress(OSError, ValueError):
            facts = Path(path).stat()  # Through a link, as a revision's untracked files are.
            if stat.S_ISREG(facts.st_mode) and facts.st_mtime < self._started:
                return True
        return any(map(_FOLDER.fullmatch, Path(path).parts))

    def guards_within(self, folder: Any) -> bool:
        return any(map(self.guards, chain([folder], Path(os.fsdecode(folder)).rglob("*"))))

    def _is_cached(self, path: Any) -> bool:
        """Downloads and compiled kernels are let through, or every trial would make them again."""
        place = Path(path).absolute()
        return "torchinductor" in str(place) or any(map(place.is_relative_to, self._caches))


def divert_checkpoints(scratch: Path) -> None:
    """For the rest of this process."""
    overlay = _Overlay(scratch)
    spared: set[str] = set()  # Folders that the script takes to be gone

    def saving(save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return save(obj, overlay.to_write(f), *args, **kwargs)

    def loading(load: Any, *args: Any, **kwargs: Any) -> Any:
        return load(*map(overlay.to_read, args[:1]), *args[1:], **kwargs)

    def opening(open_: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode and "+" in mode and overlay.guards(file) and overlay.to_read(file) is file:
            moving(None, file, file)  # It is to be changed in place.
        writes = not set(mode).isdisjoint("wx") and overlay.guards(file)
        return open_(overlay.to_write(file) if writes else overlay.to_read(file), mode, *args, **kwargs)

    def opening_a_descriptor(open_: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & os.O_TRUNC and kwargs.get("dir_fd") is None and overlay.guards(path):
            path, flags = overlay.to_write(path), flags | os.O_CREAT
        return open_(path, flags, *args, **kwargs)

    def moving(move: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if not (overlay.guards_within(src) or overlay.guards(dst)):
            return move(src, dst, *args, **kwargs)
        if os.path.isdir(src):  # noqa: PTH112
            spared.add(_absolute(src))  # Scripts set their last output aside before they start.
            Path(overlay.to_write(dst)).mkdir(exist_ok=True)
            return dst
        if os.path.isdir(dst):  # noqa: PTH112
            dst = Path(os.fsdecode(dst), Path(os.fsdecode(src)).name)
        with open(overlay.to_read(src), "rb") as source, open(overlay.to_write(dst), "wb") as target:  # noqa: PTH123
            shutil.copyfileobj(source, target)
        return dst

    def linking(link: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not (overlay.guards(src) or overlay.guards(dst)):
            link(src, dst, *args, **kwargs)
        elif (source := overlay.to_read(src)) is not src:
            shutil.copyfile(source, overlay.to_write(dst))

    def making_a_folder(make: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if overlay.guards(path) and not Path(_absolute(path)).is_file():
            Path(overlay.to_write(path)).mkdir(exist_ok=True)  # An earlier trial has made it too.
        elif not (_is_path(path) and _absolute(path) in spared):
            make(path, *args, **kwargs)
            if _is_path(path) and _RUN_FOLDER.fullmatch(Path(_absolute(path)).name) and kwargs.get("dir_fd") is None:
                with (scratch / LITTER).open("ab") as litter:
                    litter.write(os.fsencode(os.path.realpath(path)) + b"\0")

    def removing(remove: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        # Scripts that keep the latest few delete the others. With dir_fd, it is a tree that has been let go.
        if kwargs.get("dir_fd") is not None or not overlay.guards(path):
            remove(path, *args, **kwargs)

    def removing_a_tree(remove: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if overlay.guards_within(path):
            spared.add(_absolute(path))
        else:
            remove(path, *args, **kwargs)

    _wrap(saving, (torch, "save"), (torch.serialization, "save"), (torch.jit, "save"))
    _wrap(saving, (torch.jit.ScriptModule, "save"), (torch.jit.RecursiveScriptModule, "save"), bind=True)
    _wrap(loading, (torch, "load"), *((os, name) for name in ("stat", "lstat", "chmod", "utime", "listdir")))
    _wrap(linking, (os, "link"), (os, "symlink"))
    _wrap(making_a_folder, (os, "mkdir"))
    _wrap(opening, (builtins, "open"), (io, "open"))
    _wrap(opening_a_descriptor, (os, "open"))
    _wrap(moving, (os, "rename"), (os, "replace"), *((shutil, name) for name in ("move", "copy", "copy2", "copyfile")))
    _wrap(removing, (os, "remove"), (os, "unlink"))
    _wrap(removing_a_tree, (shutil, "rmtree"))
    with suppress(ImportError):
        import safetensors.torch

        # If the script's import of safetensors.torch is what imported torch, that module has yet to take these.
        home = sys.modules["safetensors.torch"]
        home = home if hasattr(home, "serialize_file") else safetensors
        _wrap(saving, (home, "serialize_file"))
        _wrap(loading, (home, "safe_open"))


def _wrap(instead: Callable[..., Any], *places: tuple[Any, str], bind: bool = False) -> None:
    for owner, name in places:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(functools.partial(instead, original))
        setattr(owner, name, functools.partialmethod(_call, wrapper) if bind else wrapper)


def _call(owner: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(owner, *args, **kwargs)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100
