"""A run's folder: a manifest, append-only logs of raw records, and a summary."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import msgspec

from stepwatch.records.errors import UsageError
from stepwatch.records.files import check_writable, write_atomically
from stepwatch.records.options import flag_name, outputs_of
from stepwatch.records.secrets import has_nothing_to_hide, scrubbed_values, without_secrets

FORMAT_VERSION = 1
RUNS_HOME = Path(".stepwatch")
MANIFEST = "run.json"
TRAINING_COMMANDS = ("watch", "fit", "meter")
SUMMARY = "summary.json"

Record = TypeVar("Record")
_ENCODER = msgspec.json.Encoder()


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int
    command: str
    started: str
    """ISO 8601, in UTC."""
    arguments: list[str] | None = None
    """The command line after `stepwatch`; None for a run started from Python."""
    request: dict[str, Any] = {}
    """What was asked for, in the command's own terms; `--resume` compares it."""


class JsonlReader(Generic[Record]):
    """Reads a log that may still be growing, less any line that a kill cut short."""

    def __init__(self, path: Path, kind: Any, version: int = FORMAT_VERSION) -> None:
        """`version` is the newest that a record may name as its `format_version`."""
        self.path, self._decoder, self._version = path, msgspec.json.Decoder(kind), version
        self._offset = self._lines = 0

    def new_records(self) -> Iterator[Record]:
        try:
            with suppress(FileNotFoundError), self.path.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    records = self._decode(line)
                    if not (records or line.endswith(b"\n")):  # It may still be being written.
                        return
                    self._offset, self._lines = self._offset + len(line), self._lines + line.count(b"\n")
                    yield from records
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _decode(self, line: bytes) -> list[Record]:
        try:
            record = self._decoder.decode(line)
        except msgspec.ValidationError as error:
            if self._is_passed_over(error):
                return []
            where = f"at line {self._lines + 1}"
            raise UsageError(f"{self.path} is damaged {where}, or from a newer Stepwatch: {error}.") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return []
        check_version(getattr(record, "format_version", 1), self._version, self.path)
        return [record]

    def _is_passed_over(self, error: msgspec.ValidationError) -> bool:
        return False


class Run:
    """A run's folder. Every file in it is either replaced atomically or appended to a line at a time."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        without_secrets(sys.argv)  # Remembers them. In a watched or metered script, a note may quote one.

    @classmethod
    def create(
        cls, command: str, out: Path | None = None, *, arguments: list[str] | None = None, request: object = None
    ) -> Self:
        """Start a run in `out`, or in a new folder under .stepwatch. An earlier run is never overwritten."""
        if out is None:
            out = _new_folder(command)
        elif (out / MANIFEST).exists():
            raise UsageError(f"{out} already holds a run. Choose another --out, or delete that folder.")
        elif (out / SUMMARY).exists():
            raise UsageError(f"{out} already holds a {SUMMARY}, which the run would overwrite. Choose another --out.")
        check_writable(out / MANIFEST, "--out")
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            command=command,
            started=datetime.now(UTC).isoformat(timespec="milliseconds"),
            arguments=arguments and without_secrets(arguments),
            request=as_stored(request or {}),
        )
        write_atomically(out / MANIFEST, to_json(manifest))
        # Absolute, because the user's code may change the working directory.
        return cls(out.absolute(), manifest)

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            check_version(fields.get("format_version"), FORMAT_VERSION, path)
            manifest = msgspec.convert(fields, Manifest)
            # An earlier release hid fewer secrets, and a report must not pass those on.
            manifest.arguments = manifest.arguments and without_secrets(manifest.arguments)
            manifest.request = as_stored(manifest.request)
            return cls(folder.absolute(), manifest)
        except OSError:
            raise UsageError(f"{folder} is not a Stepwatch run: it has no readable {MANIFEST}.") from None
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is damaged: {error}.") from None

    @classmethod
    def saved(cls, home: Path = RUNS_HOME) -> list[Self]:
        """The readable runs under `home`, the latest first."""
        runs = []
        for manifest in home.glob(f"*/{MANIFEST}"):
            with suppress(UsageError):
                runs.append(cls.open(manifest.parent))
        return sorted(runs, key=lambda run: run.manifest.started, reverse=True)

    def restate(self, arguments: list[str] | None) -> None:
        """Store the command line that has taken this run further, in place of the first."""
        if (arguments := arguments and without_secrets(arguments)) != self.manifest.arguments:
            self.manifest.arguments = arguments
            write_atomically(self.folder / MANIFEST, to_json(self.manifest))

    def discard(self) -> None:
        """Take back a run that turned out to be wrongly asked for, so that its folder can be used again."""
        (self.folder / MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):  # The folder holds files of the user's.
            self.folder.rmdir()

    def append(self, name: str, *records: object) -> None:
        """Add lines to a log. Only one process may write to each."""
        with (self.folder / name).open("a+b") as file:
            if file.tell():  # A kill can leave half a line, which must not swallow the next.
                file.seek(-1, 2)
                if file.read(1) != b"\n":
                    file.write(b"\n")
            file.write(_to_lines(records))

    def read(self, name: str, kind: type[Record]) -> Iterator[Record]:
        return JsonlReader(self.folder / name, kind).new_records()

    def write_summary(self, summary: object, also_to: Path | None = None, *, is_last: bool = True) -> None:
        content = to_json(summary)
        write_atomically(self.folder / SUMMARY, content)
        if also_to is not None:
            write_atomically(also_to, content, is_last=is_last)


def check_outputs(options: object) -> None:
    """Refuse, before any work starts, a run folder or a file that could not be written."""
    for name, path in outputs_of(options).items():
        check_writable(path / MANIFEST if name == "out" else path, flag_name(name))


def check_version(found: object, newest: int, path: object) -> None:
    if type(found) is not int or found < 1:
        raise UsageError(f"{path} has no valid format_version, so it is damaged or not from Stepwatch.")
    if found > newest:
        raise UsageError(f"{path} has format version {found}, and this Stepwatch reads up to {newest}. Upgrade it.")


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(scrubbed_values(value)), indent=2) + b"\n"


def _to_lines(records: tuple[object, ...]) -> bytes:
    with suppress(TypeError, UnicodeEncodeError):  # Scrubbing also turns what JSON cannot hold into text.
        if has_nothing_to_hide(lines := _ENCODER.encode_lines(records)):
            return lines
    return _ENCODER.encode_lines(scrubbed_values(records))


def as_stored(value: object) -> Any:
    """`value` as it reads back from JSON, so that it can be compared with a stored one."""
    return msgspec.json.decode(msgspec.json.encode(scrubbed_values(value)))


def runs_home() -> Path:
    """The default place for runs, which git is told to ignore."""
    ignore_all = RUNS_HOME / ".gitignore"
    check_writable(ignore_all, "the run folder (set it with --out)")
    if not ignore_all.exists():
        write_atomically(ignore_all, "*\n")
    return RUNS_HOME


def _new_folder(command: str) -> Path:
    runs_home()
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{command}"
    for attempt in count(1):
        folder = RUNS_HOME / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
