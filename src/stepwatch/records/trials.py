"""One trial: what a worker is asked, and the raw figures that it brings back."""

from dataclasses import dataclass

import msgspec

from stepwatch.records.environment import Environment
from stepwatch.records.flops import FlopCount, Peak
from stepwatch.records.messages import Failure
from stepwatch.records.settings import Settings
from stepwatch.records.workloads import WorkloadName, WorkloadOptions

TRIALS = "trials.jsonl"
FREE_PHASES_SECONDS = 0.005
"""From this step time on, marking the phases costs well under 1% on any device."""

LITTER = "litter"
"""In a script's scratch folder: the log folders that its trials made, each ended by a NUL."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How long to run. A step count that is None is chosen from the step's own speed."""

    warmup_steps: int | None = None
    steps: int | None = None
    seconds: float = 1.0
    phases: bool = False
    """Time the phases even where that adds to a very short step."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """A few seeded steps before any are timed, to take their fingerprint."""

    steps: int = 5
    calm: bool = False
    """Without dropout."""
    nudge: float = 0.0
    """Change each weight by about this share first, to see how far rounding alone can move the results."""
    survey: bool = False


@dataclass(frozen=True, kw_only=True)
class Script:
    words: tuple[str, ...]
    """A script's name, or `-m` and a module; then its arguments."""
    scratch: str
    """Where what it saves goes instead."""


@dataclass(frozen=True, kw_only=True)
class TrialOrder:
    name: WorkloadName
    options: WorkloadOptions
    settings: Settings
    mode: str
    batch_size: int | None
    schedule: Schedule = Schedule()
    repeat: int = 0
    strict: bool = True
    """Refuse an option that this workload does not read."""
    with_loader: bool = False
    unallocated: bool = False
    """Profile without weights, or answer None."""
    find_peak: bool = False
    device_memory_limit: int | None = None
    rank: int = 0
    ranks: int = 1
    rendezvous: str | None = None
    check: Check | None = None
    script: Script | None = None

    @property
    def arm_job(self) -> str:
        """The job that takes turns for this order."""
        return "script:serve" if self.script else "arm:serve"


class Window(msgspec.Struct, kw_only=True):
    """Consecutive timed steps, with a sync before the first and after the last."""

    seconds: float
    step_seconds: list[float]
    samples: int | None
    tokens: int | None = None
    token_slots: int | None = None
    phase_seconds: dict[str, float] = {}
    replicated: bool = False
    """Every rank had the same batches, so they count once."""


class Timing(msgspec.Struct, kw_only=True):
    window: Window
    first_step_seconds: float
    warmup_steps: int
    warmup_seconds: float
    settled: bool
    """Whether steps had stopped getting faster when the timing began."""
    drift: float | None = None
    skipped_steps: int = 0
    core_wait_share: float | None = None


class Measurement(msgspec.Struct, kw_only=True):
    environment: Environment
    model_class: str
    parameters: int
    samples_per_batch: int | None
    input_size: list[int] | None = None
    seq_len: int | None = None
    optimizer: str | None = None
    tf32: dict[str, bool] = {}
    build_seconds: float | None = None
    compile_seconds: float | None = None
    timing: Timing | None = None
    loader: Window | None = None
    peak_memory_bytes: int | None = None
    baseline_memory_bytes: int | None = None
    flops_per_step: float | None = None
    forward_flops_per_sample: float | None = None
    activations_per_sample: float | None = None
    counting_seconds: float | None = None
    profile: FlopCount | None = None
    peak: Peak | None = None
    notes: list[str] = []


class Trial(msgspec.Struct, kw_only=True):
    """A line of trials.jsonl."""

    workload: str
    source_digest: str | None = None
    """Of the user's file. A trial of an earlier version of it is not resumed."""
    mode: str
    batch_size_asked: int | None
    batch_size: int | None
    ranks: int = 1
    wall_seconds: float | None = None
    """From its start to its end. None where processes took turns."""
    measurements: list[Measurement] = []
    """One for each rank; none after a failure."""
    failure: Failure | None = None
