"""What a comparison holds against what: workloads, changed settings, or a revision."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch.experiments.checks import (
    check_has_loader,
    check_machine,
    expand_names,
    file_of,
    idle_options,
    modules_to_preload,
    sharing_cores,
)
from stepwatch.experiments.revision import Revision, find_revision
from stepwatch.experiments.rounds import Entrant
from stepwatch.experiments.variants import Variant, varied
from stepwatch.experiments.workers import Workers
from stepwatch.records.bench import parse_bytes
from stepwatch.records.compare import LETTERS, Checkout, CompareOptions, Warmed
from stepwatch.records.errors import UsageError
from stepwatch.records.settings import Settings
from stepwatch.records.trials import Schedule, TrialOrder
from stepwatch.records.workloads import WorkloadName, WorkloadOptions, name_workload

_LISTED_FILES = 5


@dataclass(frozen=True)
class Sides:
    """The arms as asked for, before any name has been looked up."""

    workloads: Sequence[Any]
    variants: Sequence[Variant] = ()
    against: str | None = None

    def __post_init__(self) -> None:
        if not self.workloads:
            raise UsageError("Name what to compare, as in: stepwatch compare resnet18 resnet34")
        if self.variants and self.against is not None:
            raise UsageError("--vs and --against would change two things at once. Choose one.")
        if (self.variants or self.against is not None) and len(self.workloads) > 1:
            raise UsageError(
                f"{'--vs' if self.variants else '--against'} takes one workload, not {len(self.workloads)}."
            )


class Lineup:
    """The arms. Making it checks all that needs no torch, and `check` the rest."""

    def __init__(
        self, sides: Sides, options: CompareOptions, shaping: WorkloadOptions, settings: Settings, stack: ExitStack
    ) -> None:
        """`stack` keeps a revision's files until the comparison ends."""
        self._sides, self._options, self._shaping, self._stack = sides, options, shaping, stack
        self._settings = sharing_cores(settings, options.nproc)
        self._names = [name_workload(workload) for workload in sides.workloads]
        shaping.check_apply_to(self._names)
        if options.with_loader:
            check_has_loader(self._names)
        self._revision: Revision | None = None
        self._borrowed: Path | None = None
        if sides.against is not None:
            self._revision = find_revision(sides.against, file_of(self._names[0]))
        self.entrants = self._line_up(self._names)
        if len(self.entrants) == 1 and not self._revision and self._names[0].kind not in ("timm", "torchvision"):
            _check_count(1)
        self.preload = modules_to_preload(self._names, self._revision.packages() if self._revision else frozenset())
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def check(self, workers: Workers) -> None:
        options = self._options
        workers.launch(max(2, len(self.entrants)) * options.nproc)
        kinds = {(repr(entrant.order.settings), entrant.order.options.opt): entrant.order for entrant in self.entrants}
        checked = [check_machine(workers[0], order.settings, order.options, options.nproc) for order in kinds.values()]
        self.environment = checked[0][0]
        self.warnings = list(dict.fromkeys(warning for _, warnings in checked for warning in warnings))
        if self._revision is None:
            self.entrants = self._line_up([each for name in self._names for each in self._expanded(name, workers)])
        else:
            self.entrants = self._with_revision(self._revision, self.entrants[0])
        _check_count(len(self.entrants))
        if options.memory_limit and all(environment.device != "cpu" for environment, _ in checked):
            self.entrants = [_limited(entrant, parse_bytes(options.memory_limit)) for entrant in self.entrants]
        self._warn_of_idle_options()

    def check_sources(self, warmed: Mapping[int, Warmed]) -> None:
        """Say whose code the two sides really ran: the same code on both would pass any gate."""
        if self._revision is None:
            return
        then, now = warmed[0].sources, warmed[1].sources
        borrowed = self._borrowed and self._borrowed.as_posix()
        if not any(digest for path, digest in then.items() if path != borrowed):
            raise UsageError(
                f"{self._names[0]} runs no code that {self._revision} holds, so both sides would be the same. "
                "Commit your file, or compare with --vs."
            )
        changed = sorted(path for path in then | now if then.get(path, "") not in (None, now.get(path)))
        more = f" and {len(changed) - _LISTED_FILES} more" if len(changed) > _LISTED_FILES else ""
        self.notes = [f"{borrowed} is not in {self._revision}, so both sides ran the work tree's."] if borrowed else []
        self.notes.append(
            f"Imported code that differs: {', '.join(changed[:_LISTED_FILES])}{more}."
            if changed
            else "No imported module differs between the two sides."
        )

    def _expanded(self, name: WorkloadName, workers: Workers) -> list[WorkloadName]:
        if name.kind not in ("timm", "torchvision"):  # Its arm checks it as soon, without running the module twice.
            return [name]
        return list(expand_names(workers[0], [name], self._shaping, self.environment, self._options.timeout))

    def _line_up(self, names: Sequence[WorkloadName]) -> list[Entrant]:
        options, variants = self._options, self._sides.variants
        if variants and len(names) > 1:
            raise UsageError(f"--vs takes one workload, and {self._names[0]} matches {len(names)}.")
        entrants = [
            Entrant(
                str(name),
                TrialOrder(
                    name=name,
                    options=self._shaping,
                    settings=self._settings,
                    mode=options.bench or "train",
                    batch_size=options.batch_size,
                    schedule=Schedule(warmup_steps=options.num_warm_iter, seconds=0.4),
                    strict=len(names) == 1,
                    with_loader=options.with_loader,
                    ranks=options.nproc,
                ),
                Checkout(root=Path.cwd().resolve()),
            )
            for name in names
        ]
        return entrants + [varied(entrants[0], variant) for variant in variants]

    def _with_revision(self, revision: Revision, entrant: Entrant) -> list[Entrant]:
        file = file_of(entrant.order.name)
        if file is not None and file.resolve().is_relative_to(revision.root):
            inner = file.resolve().relative_to(revision.root)
            self._borrowed = None if revision.holds(inner) else inner
        now = Checkout(root=revision.root, packages=revision.packages())
        then = dataclasses.replace(now, revision=self._stack.enter_context(revision.exported(self._borrowed)))
        return [
            Entrant(f"{entrant.label} at {revision}", entrant.order, then),
            Entrant(f"{entrant.label} in the work tree", entrant.order, now),
        ]

    def _warn_of_idle_options(self) -> None:
        orders = [entrant.order for entrant in self.entrants]
        given = {name for order in orders for name in (*order.options.given(), *order.settings.changes())}
        self.warnings += idle_options(given, trains=orders[0].mode == "train", loads=self._options.with_loader)
        if self._sides.variants and orders[0] in orders[1:]:
            self.warnings.append("--vs changes nothing: that is how A runs already.")


def _limited(entrant: Entrant, limit: int | None) -> Entrant:
    return dataclasses.replace(entrant, order=dataclasses.replace(entrant.order, device_memory_limit=limit))


def _check_count(arms: int) -> None:
    if arms < 2:
        raise UsageError(
            "There is nothing to compare with. Name a second workload, or add --vs KEY=VALUE or --against REVISION."
        )
    if arms > len(LETTERS):
        raise UsageError(f"{arms} arms are over the limit of {len(LETTERS)}. For a sweep, use stepwatch bench.")
