"""What a manager and its worker say to each other, one JSON line at a time."""

import socket
from typing import Any, Literal

import msgspec

FailureKind = Literal["usage", "exception", "out_of_memory", "crash", "timeout", "skipped"]
HIDE = "-"
"""Before a name among an interpreter's modules to import: the others are not to find that one."""


class Failure(msgspec.Struct, frozen=True):
    kind: FailureKind
    message: str
    traceback: str | None = None


class Message(msgspec.Struct):
    """An interpreter is sent each `job` on its stdin, and says `ready`, `started` and `exit` on its stdout.

    A job's processes connect to its address and say `hello`, then `progress`, `answer` or `failure`. A trial's ranks
    are sent each `turn`, and then `finish`. A script's process may also say that it has `left` after so many steps, or
    give an error that is the `cause` if the script then fails.
    """

    kind: str
    body: Any = None


class Address(msgspec.Struct, frozen=True):
    place: str | tuple[str, int]
    key: str
    """The secret that the job's own processes show, since any local process could connect."""


class Hello(msgspec.Struct):
    key: str
    pid: int
    rank: int | None
    """The process's rank, or None if it answers no requests, as a launcher does not."""
    ranks: int


class Job(msgspec.Struct):
    function: str
    """`module:function` under stepwatch.worker, called with the argument and a Channel."""
    argument: bytes
    """Pickled by the manager, so that tuples and the user's objects arrive as they are."""
    search_path: list[str]
    """The manager's sys.path, where a function given as an object finds its modules."""
    directory: str
    sandbox: str | None
    """The folder of the trial's sandbox, if it has one. That names the directory instead."""
    address: Address
    rank: int | None
    ranks: int


def socket_for(place: str | tuple[str, int]) -> socket.socket:
    return socket.socket(socket.AF_UNIX if isinstance(place, str) else socket.AF_INET)


def encode(kind: str, body: object = None) -> bytes:
    # The first newline ends any line that a killed worker left unfinished.
    return b"\n" + msgspec.json.encode(Message(kind, body)) + b"\n"


def decode(line: bytes) -> Message | None:
    try:
        return msgspec.json.decode(line, type=Message)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
