"""Deciding, from the winners' fresh rounds, what is claimed and saved."""

import dataclasses
import math
import shlex

import msgspec

from stepwatch.analysis.job import job_seconds, pays_from
from stepwatch.experiments.tune.confirmation import Confirmation, Proof
from stepwatch.experiments.tune.search import Candidate, Search
from stepwatch.records.compare import Change
from stepwatch.records.formatting import ARGUMENTS
from stepwatch.records.settings import Settings
from stepwatch.records.tune import CHANGED, UNVERIFIED, Best, Gain, Summary

_ITSELF = Change(verdict="same", speedup=1.0, speedup_low=1.0, speedup_high=1.0)
_ROUGHLY = 1.15


def finalists(search: Search, wanted: str) -> list[Candidate]:
    """The distinct best of all levels: first the one that would be saved, then those to fall back on."""
    levels = list(search.best)
    allowed = [*([CHANGED] if CHANGED in levels else []), *levels[levels.index(wanted) :: -1]]
    ordered = [search.best[level] for level in dict.fromkeys([*allowed, *levels])]
    return list({repr(each.changes): each for each in ordered if each.picks and each.fits}.values())


def conclude(
    summary: Summary, search: Search, confirmation: Confirmation | None, wanted: str, base: Settings
) -> tuple[Candidate, Settings] | None:
    """Fills the summary in, and returns the winner with the settings to save: None if nothing fits in memory."""
    proofs = (
        {repr(proof.candidate.changes): proof for proof in confirmation.proofs(search.judge)} if confirmation else {}
    )
    summary.rounds = len(confirmation.whole_rounds(confirmation.rounds)) if confirmation else 0
    for candidate, failed in confirmation.failures if confirmation else ():
        summary.notes.append(f"{_spelt(candidate)} failed when measured afresh. {failed.failure.message}")

    def proof_of(candidate: Candidate) -> Proof | None:
        return proofs.get(repr(candidate.changes))

    summary.baseline = _best("baseline", search.baseline, proof_of(search.baseline))
    summary.levels = [_best(level, each, proof_of(each)) for level, each in search.best.items() if each.fits]
    allowed = [each for each in finalists(search, wanted) if each.level == CHANGED or _is_within(each, search, wanted)]
    proven: list[Proof] = []
    for proof in filter(None, map(proof_of, allowed)):
        if objection := _objection(proof, search, wanted):
            summary.notes += [] if proven else [f"{_spelt(proof.candidate)} {objection}."]
        else:
            proven.append(proof)
    # Of two that are as fast, the stricter.
    winning = max(reversed(proven), key=lambda proof: proof.job.speedup or 0, default=None)
    winner = winning.candidate if winning else search.baseline
    if not winner.fits:
        return None
    _describe(summary, winner, _best(wanted, winner, proof_of(winner)))
    if winning is not None:
        _describe_job(summary, proofs[repr({})], winning)
    if not search.judge.check.is_repeatable:
        summary.numerics = UNVERIFIED if winner.picks else summary.numerics
    settings = base.replace(**{name: value for name, value in winner.changes.items() if hasattr(Settings, name)})
    settings = settings.replace(tuned_on=summary.environment.hardware)
    summary.settings = dataclasses.asdict(settings)
    return winner, settings


def _objection(proof: Proof, search: Search, wanted: str) -> str | None:
    losses, level = proof.losses, proof.numerics.level
    if level is None or (losses is not None and losses.difference is None):
        return "is not saved: with other seeds, its loss was not finite"
    if losses is not None and not losses.passed:
        return f"is not saved: its loss was {losses.difference:+.1%} off, where seeds account for {losses.limit:.1%}"
    if wanted == "exact" and level == "close":
        return "is not saved: with other seeds, it did not end with the same bits"
    if proof.job.verdict != "faster" and search.baseline.fits:
        return "looked faster in the search, but fresh processes did not show that"
    return None


def _best(level: str, candidate: Candidate, proof: Proof | None) -> Best:
    step, job = (proof.step, proof.job) if proof else (Change(speedup=candidate.speedup),) * 2
    step, job = (step, job) if candidate.picks else (_ITSELF, _ITSELF)
    numerics, result = proof.numerics if proof else candidate.numerics, proof.result if proof else None
    return Best(
        **msgspec.structs.asdict(msgspec.structs.replace(step, verdict=job.verdict)),
        job_speedup=job.speedup,
        job_speedup_low=job.speedup_low,
        job_speedup_high=job.speedup_high,
        level=level,
        changes=candidate.changes,
        numerics=numerics.level or candidate.level,
        same_distribution=numerics.same_distribution,
        step_time_ms=result.step_time_ms if result else 1000 * candidate.trial.costs.step,
        samples_per_sec=result.samples_per_sec if result else None,
        peak_memory_bytes=result.peak_memory_bytes if result else candidate.trial.warmed.peak_memory_bytes,
    )


def _describe(summary: Summary, winner: Candidate, best: Best) -> None:
    warmed = winner.trial.warmed
    for name in ("speedup", "speedup_low", "speedup_high", "job_speedup", "job_speedup_low", "job_speedup_high"):
        setattr(summary, name, getattr(best, name))
    summary.numerics, summary.same_distribution = best.numerics, best.same_distribution
    summary.errors = winner.numerics.errors
    summary.tolerances = {name: winner.numerics.tolerances[name] for name in winner.numerics.errors}
    summary.batch_size = winner.changes.get("batch_size")
    added = [words for name, words in winner.changes.items() if name.startswith(ARGUMENTS)]
    summary.arguments = [word for words in added for word in shlex.split(words)]
    summary.gains = [
        Gain(option=option.name, change=dict(changes), speedup=gain)
        for (option, changes), gain in zip(winner.picks.items(), _gains_of(winner, best), strict=True)
    ]
    summary.code = [warmed.code[name] for name in winner.changes if name in warmed.code]
    if summary.batch_size:
        summary.code.append(f"loader = DataLoader(..., batch_size={summary.batch_size})")
    summary.step_time_ms = best.step_time_ms


def _gains_of(winner: Candidate, best: Best) -> list[float | None]:
    """Each option's gain rests on one short trial, so they are given only if the fresh rounds bear them out."""
    gains = [winner.gains.get(option) for option in winner.picks]
    if len(gains) == 1:
        return [best.job_speedup]
    if best.job_speedup_low is None or best.job_speedup_high is None:
        return gains
    product = math.prod(filter(None, gains))
    is_too_low = all(gains) and product < best.job_speedup_low / _ROUGHLY
    return [None] * len(gains) if is_too_low or product > best.job_speedup_high * _ROUGHLY else gains


def _describe_job(summary: Summary, baseline: Proof, winner: Proof) -> None:
    job, summary.loss_check = summary.job, winner.losses
    assert job is not None and winner.job.speedup
    job.baseline_sec = job_seconds(baseline.costs, job.steps)
    job.saved_sec = job.baseline_sec * (1 - 1 / winner.job.speedup)
    job.pays_from_steps = None if summary.batch_size else pays_from(baseline.costs, winner.costs)
    if "torchcompile" in winner.candidate.changes and (seconds := winner.candidate.trial.warmed.compile_seconds):
        summary.compile_sec = seconds
        gain = next((each.speedup for each in summary.gains if "torchcompile" in each.change), None)
        # That gain is the job's, of which the compiling has been paid already.
        steps = job.steps * winner.costs.step
        saved = ((gain or 1) * (steps + seconds) - steps) / job.steps
        summary.compile_pays_off_steps = math.ceil(seconds / saved) if gain and saved > 0 else None


def _is_within(candidate: Candidate, search: Search, wanted: str) -> bool:
    levels = list(search.best)
    return levels.index(candidate.level) <= levels.index(wanted)


def _spelt(candidate: Candidate) -> str:
    return " + ".join(option.name for option in candidate.picks).capitalize()
