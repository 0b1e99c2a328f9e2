"""What a manager and its worker say to each other, one JSON line at a time."""

from typing import Any, Literal

import msgspec

FailureKind = Literal["usage", "exception", "out_of_memory", "crash", "timeout", "skipped"]


class Failure(msgspec.Struct, frozen=True):
    kind: FailureKind
    message: str
    traceback: str | None = None


class Message(msgspec.Struct):
    """To a worker: `job`, then any `request`s. From it: `ready`, `started`, `progress`, `result`, `failure`, `exit`."""

    kind: str
    body: Any = None


class Job(msgspec.Struct):
    function: str
    """`module:function` under stepwatch.worker, called with the argument and a Channel."""
    argument: bytes
    """Pickled by the manager, so that tuples and the user's objects arrive as they are."""
    search_path: list[str]
    """The manager's sys.path, where a function given as an object finds its modules."""
    directory: str


def encode(kind: str, body: object = None) -> bytes:
    # The first newline ends any line that a killed worker left unfinished.
    return b"\n" + msgspec.json.encode(Message(kind, body)) + b"\n"


def decode(line: bytes) -> Message | None:
    try:
        return msgspec.json.decode(line, type=Message)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
