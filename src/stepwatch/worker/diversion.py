"""Keeping a trial's checkpoints from the real ones: they are written, read back and renamed in a scratch folder."""

import builtins
import functools
import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_SUFFIXES = {".pt", ".pth", ".ckpt", ".safetensors"}
_FOLDER = re.compile(r"checkpoint-\d+")  # transformers would resume from what a trial left in one.


class _Overlay:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._moved: dict[str, str] = {}

    def to_read(self, path: Any) -> Any:
        return self._moved.get(os.path.abspath(path), path) if _is_path(path) else path  # noqa: PTH100

    def to_write(self, path: Any) -> Any:
        if not _is_path(path) or Path(path).absolute().is_relative_to(self._scratch):
            return path
        real = os.path.abspath(path)  # noqa: PTH100
        name = hashlib.sha256(os.fsencode(real)).hexdigest()[:16] + Path(real).suffix
        return self._moved.setdefault(real, str(self._scratch / name))

    def guards(self, path: Any) -> bool:
        """Downloaded weights are let through, or every trial would fetch them again."""
        if not _is_path(path):
            return False
        parts = Path(path).parts
        is_checkpoint = not _SUFFIXES.isdisjoint(Path(path).suffixes) or any(map(_FOLDER.fullmatch, parts))
        return self.to_read(path) is not path or (is_checkpoint and ".cache" not in parts)


def divert_checkpoints(scratch: Path) -> None:
    """For the rest of this process."""
    overlay = _Overlay(scratch)

    def saving(save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return save(obj, overlay.to_write(f), *args, **kwargs)

    def loading(load: Any, *args: Any, **kwargs: Any) -> Any:
        return load(*map(overlay.to_read, args[:1]), *args[1:], **kwargs)

    def opening(open_: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not set(mode).isdisjoint("wax+") and overlay.guards(file)
        return open_(overlay.to_write(file) if writes else overlay.to_read(file), mode, *args, **kwargs)

    def moving(move: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if not (overlay.guards(src) or overlay.guards(dst)):
            return move(src, dst, *args, **kwargs)
        with open(overlay.to_read(src), "rb") as source, open(overlay.to_write(dst), "wb") as target:  # noqa: PTH123
            shutil.copyfileobj(source, target)
        return dst

    def making_a_folder(make: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        make(overlay.to_write(path) if overlay.guards(path) else path, *args, **kwargs)

    def removing(remove: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not overlay.guards(path):  # Scripts that keep the latest few delete the others.
            remove(path, *args, **kwargs)

    def removing_a_tree(remove: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not any(map(overlay.guards, (path, *Path(os.fsdecode(path)).rglob("*")))):
            remove(path, *args, **kwargs)

    _wrap(saving, (torch, "save"), (torch.serialization, "save"))
    _wrap(loading, (torch, "load"), *((os, name) for name in ("stat", "lstat", "chmod", "utime", "listdir")))
    _wrap(making_a_folder, (os, "mkdir"))
    _wrap(opening, (builtins, "open"), (io, "open"))
    _wrap(moving, (os, "rename"), (os, "replace"), *((shutil, name) for name in ("move", "copy", "copy2", "copyfile")))
    _wrap(removing, (os, "remove"), (os, "unlink"))
    _wrap(removing_a_tree, (shutil, "rmtree"))
    with suppress(ImportError):
        import safetensors.torch

        _wrap(saving, (safetensors.torch, "serialize_file"))
        _wrap(loading, (safetensors.torch, "safe_open"))


def _wrap(instead: Callable[..., Any], *places: tuple[Any, str]) -> None:
    for owner, name in places:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(functools.partial(instead, original)))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | Path)
