"""What `tune` can try, and when. What a setting does is in its transform."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stepwatch.analysis.diagnosis.input_bound import repeatable_share
from stepwatch.experiments.tune.situation import UNKNOWN_GAIN, UNKNOWN_SHARE, Situation
from stepwatch.records.formatting import ARGUMENTS
from stepwatch.records.tune import CHANGED

Changes = Mapping[str, Any]

_MOST_WORKERS = 32
_LARGE_BYTES = 2**20
_LEAST_COMPILING_SECONDS = 5


def gain_from(share: float, removed: float = 1.0) -> float:
    """The speed-up from removing that much of a share of the time."""
    return 1 / max(0.02, 1 - share * removed)


@dataclass(frozen=True)
class Option:
    name: str
    level: str
    """The level of numerics that it is expected to reach. The check decides which it does."""
    values: Callable[[Situation], Sequence[Changes]]
    """The changes to try in turn, until one brings no gain. There are none where it does not apply."""
    stage: Literal["asked", "likely", "unlikely", "costly", "memory"] = "likely"
    gain: Callable[[Situation], float] = lambda now: UNKNOWN_GAIN
    """The likely speed-up. It orders the options, and one that is near 1 is not tried."""
    tries_all: bool = False
    on_loader: bool = False
    adds_workers: bool = False
    spans_epochs: bool = False
    """Whether its gain lies in evaluation or between epochs, where a step's wait for data does not show it."""
    tried_again: bool = False
    """Whether it gets a second try once other options have made the step faster."""
    is_erratic: bool = False
    """Whether its gain differs from process to process, so that one pair of them is too few."""


def _each(setting: str, values: Sequence[Any], applies: object = True) -> list[Changes]:
    return [{setting: value} for value in values] if applies else []


def _workers(now: Situation) -> list[Changes]:
    loader = now.survey.loader
    if loader is None or not loader.takes_any_workers or not now.waits_for_data:
        return []
    # More workers than cores help where they wait for storage.
    working = 1.0 if now.loading_cpu_share is None else max(now.loading_cpu_share, 0.01)
    most = min(_MOST_WORKERS, max(2, round(now.cores / working), 16 * (now.loading_cpu_share is None)))
    most = most if now.most_workers is None else min(most, now.most_workers)
    # Far past the need, a gain is luck or a fuller queue, and starting them costs time at every epoch.
    most = min(most, max(2, round(3 * now.workers_needed)))
    counts = [count for count in (2, 4, 8, 16, 32) if now.workers < count <= most]
    return _each("loader_workers", [count for count in counts if count >= now.workers_needed] or counts[-1:])


def _gain_of_workers(now: Situation) -> float:
    """Workers that share the step's cores hide only a part of their work."""
    busy = (now.survey.environment.threads or 1) if now.has("cpu") else 1
    hidden = max(0.3, min(1.0, (now.cores - busy) / max(now.workers_needed, 0.1)))
    working = 0.5 if now.loading_cpu_share is None else now.loading_cpu_share
    return gain_from(now.loading_share, 1 - working + working * hidden)


def _cache(now: Situation) -> list[Changes]:
    loader = now.survey.loader
    return _each("sample_cache", [True], loader and loader.takes_any_workers and not loader.batchable)


def _gain_of_cache(now: Situation) -> float:
    """Workers that keep up hide their work from the step's wait, but on a CPU they may take its cores for it."""
    if not now.reads_data_again:
        return 1.0
    stages = now.profile.input_stages if now.profile else []
    share = max(now.loading_share, now.phase_share("data"))
    if now.workers and now.has("cpu") and (now.survey.environment.threads or 1) + now.workers > now.cores:
        share = max(share, UNKNOWN_SHARE)
    return gain_from(share, 0.9 * repeatable_share(stages) if stages else 0.5)


def _gain_of_allocator(now: Situation) -> float:
    """glibc gives only large blocks back to the system."""
    memory = now.profile and now.profile.memory
    is_small = memory and (memory.activations_bytes or 0) + (memory.gradients_bytes or _LARGE_BYTES) < _LARGE_BYTES
    return 1.0 if is_small else gain_from(now.phase_share("forward", "backward", "optimizer"), 0.08)


def _gain_of_compiling(now: Situation) -> float:
    """Inductor leaves products, convolutions and attention to the same libraries, and fuses about half of the rest."""
    left = now.operator_share("mm", "linear", "conv", "attention", "rnn")
    gain = gain_from(max(0.0, now.phase_share("forward", "backward") - left), 0.5)
    return gain if now.job_seconds * (1 - 1 / gain) > _LEAST_COMPILING_SECONDS else 1.0


def _by_operators(removed: float, *parts: str) -> Callable[[Situation], float]:
    return lambda now: gain_from(now.operator_share(*parts), removed)


def _by_phases(removed: float, *phases: str) -> Callable[[Situation], float]:
    return lambda now: gain_from(now.phase_share(*phases), removed)


def asked_options(tries: Sequence[str]) -> list[Option]:
    """A script's own flags, which `--try` names."""
    return [
        Option(words, "close", lambda now, words=words: [{ARGUMENTS + words: words}], "asked")  # type: ignore[misc]
        for words in dict.fromkeys(tries)
    ]


def _cores_for_the_loader(now: Situation) -> list[Changes]:
    """Where the step computes on every core, workers that compute too only get in its threads' way."""
    loader, environment = now.survey.loader, now.survey.environment
    own, cores = environment.threads or 1, now.cores
    if loader is None or not (now.has("cpu") and now.waits_for_data and (now.workers or loader.takes_any_workers)):
        return []
    if now.workers_needed * (cores - 1) < 0.5:  # Too little loading to fill even half of a core
        return []
    loading_share = now.workers_needed / (now.workers_needed + own)  # Of the CPU time
    workers = min(now.workers or cores, max(1, round(cores * loading_share)))
    threads = max(1, cores - workers)
    return [{"threads": threads} | ({} if now.workers else {"loader_workers": workers})] if threads < own else []


def _precisions(now: Situation) -> list[Changes]:
    kind = "bfloat16" if now.has("bfloat16") else "float16" if not now.has("cpu") else None
    return _each("precision", [f"amp_{kind}"] if now.trains else [f"amp_{kind}", kind], kind)


def _threads(now: Situation) -> list[Changes]:
    own, cores = now.survey.environment.threads or 1, now.cores
    counts = [count for count in dict.fromkeys((own // 2, cores, 1)) if count not in (0, own)]
    return _each("threads", counts, now.has("cpu") and now.settings.threads is None)


def _compilers(now: Situation) -> list[Changes]:
    modes = [None, "reduce-overhead", "max-autotune"] if now.has("cuda") else [None, "max-autotune"]
    plain = [{"torchcompile": "inductor"} | ({"torchcompile_mode": mode} if mode else {}) for mode in modes]
    if not now.has("compiler") or now.settings.torchscript or now.settings.aot_autograd:
        return []
    regional = {"torchcompile": "inductor", "torchcompile_regional": True}
    return [regional, *plain] if now.survey.has_repeated_blocks else [*plain]


def _splits(now: Situation, *, under_batch_norm: bool) -> list[Changes]:
    applies = now.trains and now.has("batch_norm") == under_batch_norm
    return _each(
        "micro_batches", [count for count in (2, 4, 8, 16, 32, 64) if count <= (now.batch_size or 64)], applies
    )


def _cure(name: str, level: str, setting: str) -> Option:
    """A switch that is tried where a finding names it."""

    def values(now: Situation) -> list[Changes]:
        return _each(setting, [True], now.trains and now.gain_by(setting) > 1)

    return Option(name, level, values, gain=lambda now: now.gain_by(setting))


OPTIONS = [
    Option(
        "persistent workers",
        "exact",
        lambda now: _each(
            "persistent_workers", [True], now.workers and now.survey.loader and now.survey.loader.takes_any_workers
        ),
        # The baseline's profile cannot show the restarts of workers that tuning has added.
        gain=lambda now: max(
            now.gain_of("worker_restarts"),
            UNKNOWN_GAIN if now.settings.loader_workers and now.reads_data_again else 1.0,
        ),
        on_loader=True,
        spans_epochs=True,
    ),
    Option(
        "copy ahead",
        "exact",
        lambda now: _each("copy_ahead", [True], now.has("cuda") and now.survey.loader),
        gain=lambda now: max(now.gain_by("copy_ahead"), gain_from(now.operator_share("Memcpy HtoD", "copy_"), 0.8)),
        on_loader=True,
        spans_epochs=True,  # The copy is no part of the wait for data.
    ),
    Option("sample cache", "exact", _cache, gain=_gain_of_cache, on_loader=True, spans_epochs=True),
    Option(
        "batched fetch",
        "exact",
        lambda now: _each("batched_fetch", [True], now.survey.loader and now.survey.loader.batchable),
        gain=lambda now: gain_from(now.phase_share("data"), 0.9),
        on_loader=True,
    ),
    Option(
        "loader workers", "exact", _workers, gain=_gain_of_workers, on_loader=True, adds_workers=True, tried_again=True
    ),
    _cure("unused gradients", "exact", "skip_unused_gradients"),
    _cure("padding", "close", "trim_padding"),
    _cure("anomaly detection", "exact", "skip_anomaly_detection"),
    _cure("garbage collection", "exact", "skip_gc_collect"),
    _cure("emptying the cache", "exact", "skip_empty_cache"),
    _cure("gradient exchanges", "close", "ddp_no_sync"),
    Option(
        "fused attention",
        "close",
        lambda now: _each(
            "fused_attention", [True], now.trains and now.has("model-library", "softmax") and not now.has("attention")
        ),
        gain=lambda now: gain_from(now.operator_share("aten::_softmax", "aten::bmm"), 0.5),
    ),
    _cure("fused loss", "close", "fused_cross_entropy"),
    Option(
        "dropout masks",
        "close",
        lambda now: _each("fast_dropout", [True], now.trains and now.has("cpu", "dropout")),
        gain=lambda now: gain_from(now.operator_share("aten::bernoulli_"), 0.9),
    ),
    Option(
        "allocator",
        "exact",
        lambda now: _each("allocator", ["huge-pages" if now.has("huge-pages") else "keep"], now.has("glibc", "cpu")),
        gain=_gain_of_allocator,
        is_erratic=True,  # With glibc's defaults, one process faults thousands of pages a step, and the next none.
    ),
    Option(
        "pinned memory",
        "exact",
        lambda now: _each(
            "pin_memory",
            [True],
            (now.has("cuda") or now.has("xpu")) and now.survey.loader and not now.survey.loader.pins,
        ),
        on_loader=True,
    ),
    Option(
        "cores for the loader",
        "close",
        _cores_for_the_loader,
        "unlikely",
        lambda now: min(1.1, _gain_of_workers(now)),
        on_loader=True,
        adds_workers=True,
    ),
    Option(
        "cuDNN autotuning",
        "close",
        # It would time its algorithms again for every new shape.
        lambda now: _each("cudnn_benchmark", [True], now.has("cuda", "convolution") and now.period == 1),
        gain=_by_operators(0.15, "conv"),
    ),
    Option(
        "layout",
        "close",
        lambda now: _each("channels_last", [True], now.has("convolution")),
        gain=_by_operators(0.15, "conv", "batch_norm", "pool"),
    ),
    Option(
        "fused optimizer",
        "close",
        lambda now: _each("optimizer_impl", ["fused"], "fused" in now.survey.implementations),
        gain=_by_phases(0.6, "optimizer"),
    ),
    Option(
        "oneDNN products",
        "close",
        lambda now: _each("onednn_linear", [True], now.has("cpu", "onednn", "products") and now.in_float32),
        "unlikely",
        _by_operators(0.1, "mm"),
    ),
    Option("precision", "mixed", _precisions, gain=_by_phases(0.4, "forward", "backward"), tries_all=True),
    Option(
        "TF32",
        "mixed",
        lambda now: _each("tf32", [True], now.has("tf32") and now.in_float32),
        gain=_by_operators(0.5, "mm"),
    ),
    Option(
        "foreach optimizer",
        "exact",
        lambda now: _each(
            "optimizer_impl",
            ["foreach"],
            "foreach" in now.survey.implementations and now.settings.optimizer_impl is None and not now.has("cuda"),
        ),
        "unlikely",
        _by_phases(0.2, "optimizer"),
    ),
    Option(
        "threads", "close", _threads, "unlikely", lambda now: max(1.03, now.gain_of("oversubscribed")), tries_all=True
    ),
    Option(
        "attention",
        "close",
        lambda now: _each(
            "attention", ["cudnn", "efficient", "flash"] if now.has("cuda") else ["math"], now.has("attention")
        ),
        "unlikely",
        _by_operators(0.2, "attention"),
        tries_all=True,
    ),
    Option(
        "denormals",
        "close",
        lambda now: _each("flush_denormal", [True], now.has("cpu")),
        "unlikely",
        lambda now: now.gain_of("denormals") if now.profile else UNKNOWN_GAIN,
    ),
    Option(
        "prefetch",
        "exact",
        lambda now: _each("prefetch_factor", [4], now.waits_for_data and now.workers),
        "unlikely",
        _by_phases(0.1, "data"),
        on_loader=True,
    ),
    Option("compile", "close", _compilers, "costly", _gain_of_compiling),
    Option("micro-batches", "close", lambda now: _splits(now, under_batch_norm=False), "memory"),
    Option("recomputation", "exact", lambda now: _each("grad_checkpointing", [True], now.trains), "memory"),
    Option("micro-batches under BatchNorm", CHANGED, lambda now: _splits(now, under_batch_norm=True), "memory"),
    Option(
        "batch size",
        CHANGED,
        lambda now: _each("batch_size", [(now.batch_size or 0) * factor for factor in (2, 4, 8, 16)], now.batch_size),
    ),
]
