"""Findings of a loop that waits: for the host to queue work, or for a core."""

from stepwatch.analysis.diagnosis.gains import cores_of
from stepwatch.analysis.diagnosis.input_bound import best_workers
from stepwatch.analysis.history import History
from stepwatch.analysis.rates import phase_seconds
from stepwatch.records.formatting import duration
from stepwatch.records.loader_workers import WorkerMemory
from stepwatch.records.training import Finding

MIN_STARVED_SHARE = 0.2
MIN_BUSY_CORES = 0.25


def host_bound(history: History) -> Finding | None:
    """A device that waits for the host: its queue is empty when steps end, and it never falls behind within them."""
    checks = [r.queue_empty for r in history.readings if r.step > history.warmup and r.queue_empty is not None]
    device, host = history.phases, phase_seconds(history.measured, host=True)
    work = history.work
    if len(checks) < 4 or sum(checks) < 0.8 * len(checks) or not {"forward", "backward"} <= host.keys():
        return None
    names = [name for name in ("forward", "backward", "optimizer") if name in host and name in device]
    behind = sum(max(0.0, device[name] - host[name]) for name in names)
    issuing = sum(host[name] for name in names)
    if behind > min(0.03 * work.seconds, 0.001 * work.steps) or issuing < 0.5 * work.seconds:
        return None
    return Finding(
        kind="host_bound",
        message=(
            f"The device finishes its work as fast as the host can queue it, which takes"
            f" {duration(issuing / work.steps)} a step. Its queue was empty at {sum(checks)} of {len(checks)} checks."
        ),
        advice=(
            'Use a larger batch, torch.compile(mode="reduce-overhead") or a fused optimizer, and remove calls that'
            " wait for the device, such as .item()."
        ),
        time_share=min(1.0, issuing / work.seconds),
    )


def _workers_are_idle(history: History) -> bool:
    """Then it is other programs that take the cores."""
    latest = {group.group: group.busy_cores for each in history.records(WorkerMemory) for group in each.groups}
    return bool(latest) and all(cores is not None and cores < MIN_BUSY_CORES for cores in latest.values())


def oversubscribed(history: History) -> Finding | None:
    """More threads or loader workers than there are cores to run them."""
    cores, threads, loader = cores_of(history), history.threads, history.facts.loader
    if cores is None or not threads:
        return None
    ranks, workers, allowed = history.start.local_ranks, loader.num_workers if loader else 0, cores.allowed
    starved = history.starved_share()
    short_of_cores = (starved or 0.0) >= MIN_STARVED_SHARE
    each = f" on each of {ranks} ranks" if ranks > 1 else ""
    setting: str | None
    too_many_on_host = threads * ranks > cores.present and not history.on_accelerator
    if threads > 1 and threads * ranks > allowed and (short_of_cores or too_many_on_host):
        cause, fair = f"torch uses {threads} threads{each}", cores.of_rank
        advice = f"Set OMP_NUM_THREADS={fair}, or torch.set_num_threads({fair})."
        edit, setting = f"torch.set_num_threads({fair})", f"threads={fair}"
    elif workers * ranks > allowed and short_of_cores and not _workers_are_idle(history):
        cause = f"The loader has num_workers={workers}{each}"
        fair = best_workers(history, cores).count
        advice = f"Unless loading waits on I/O, use no more than there are cores for: num_workers={fair}."
        edit, setting = f"DataLoader(..., num_workers={fair})", None  # A script keeps its own number.
    else:
        return None
    waited = f" The training thread waited for a core {starved:.0%} of the time." if starved else ""
    message = f"{cause}, and there {'is 1 core' if allowed == 1 else f'are {allowed:g} cores'} to run on.{waited}"
    return Finding(
        kind="oversubscribed", message=message, advice=advice, time_share=starved, edit=edit, setting=setting
    )
