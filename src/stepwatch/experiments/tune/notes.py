"""What a tuning's reader must know besides its figures: what could not be checked or changed, and a busy machine."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from stepwatch.analysis.bench import waited_for_cores
from stepwatch.experiments.tune.screening import Screening
from stepwatch.experiments.tune.search import Search
from stepwatch.records.compare import Round
from stepwatch.records.profile import ProfileSummary
from stepwatch.records.tune import TuneOptions

_LONG_WAIT_SHARE = 0.2
_LEAST_GAIN_BY_HAND = 1.15


def notes_on(screening: Screening, search: Search, rounds: Sequence[Round], options: TuneOptions) -> list[str]:
    notes = [*_on_numerics(screening, search, options), *screening.subject.notes, *_on_what_was_left(screening)]
    notes += _on_edits_by_hand(screening.evidence.profile)
    if _was_busy(screening, rounds):
        notes.append(
            "Other programs kept the baseline waiting for a core. What wins on a busy machine, such as fewer "
            "threads, may lose on a quiet one. Tune again where the job will run."
        )
    if not search.baseline.fits:
        notes.append(f"The baseline does not fit in {options.memory_limit}, so a slower result may be the price.")
    return notes


def _on_numerics(screening: Screening, search: Search, options: TuneOptions) -> Iterator[str]:
    if screening.first.fingerprint and screening.first.fingerprint.is_blank:
        yield (
            "No weight moved in the first steps, so numerics could not be checked. "
            "Look for a learning rate of 0, or gradients that always overflow."
            if options.bench == "train"
            else "The forward pass returns no tensor, number or text, so numerics could not be checked."
        )
    if not search.judge.check.is_repeatable:
        yield (
            "Two runs from the same seeds gave different results, so numerics could not be checked. "
            "Look for a generator that is seeded from the clock, or made without a seed."
        )
    elif search.judge.check.repeats_exactly is False:
        yield (
            "Two runs of the baseline differ in rounding. So only a change to loading counts as exact, "
            "where it gives the same batches."
        )


def _on_what_was_left(screening: Screening) -> Iterator[str]:
    loader, chosen = screening.survey.loader, screening.survey.chosen
    if chosen:
        yield f"Left as you have set them: {', '.join(sorted(chosen))}."
    if loader is None or not screening.subject.waits_for_data:
        return
    if not loader.takes_any_workers:
        yield "The number of loader workers was left alone: more could repeat the samples of an iterable data set."
    elif "loader_workers" in chosen and _waiting_share(screening) > _LONG_WAIT_SHARE:
        yield (
            f"The script waits for data with its own num_workers={loader.workers}. If it has a flag for that, "
            f'have another number tried, as with --try="--num-workers {2 * loader.workers}".'
        )


def _on_edits_by_hand(profile: ProfileSummary | None) -> Iterator[str]:
    """Options for the loader are tried on a wait for data whether or not its finding names one."""
    for finding in profile.findings if profile else ():
        if finding.setting is None and finding.kind != "input_bound" and (finding.gain or 0) >= _LEAST_GAIN_BY_HAND:
            where = f" at {Path(finding.location).name}" if finding.location else ""
            yield (
                f"The baseline's profile found {finding.kind.replace('_', ' ')}{where}. An edit by hand could give "
                f"about {finding.gain:.1f}×: {finding.advice}"
            )


def _waiting_share(screening: Screening) -> float:
    survey, profile = screening.survey, screening.evidence.profile
    if profile is not None:
        return profile.phase_share.get("data") or 0.0
    return survey.loading_seconds / (survey.loading_seconds + survey.computing_seconds)


def _was_busy(screening: Screening, rounds: Sequence[Round]) -> bool:
    """A job with more threads and workers than there are cores keeps itself waiting."""
    environment, loader = screening.survey.environment, screening.survey.loader
    needed = screening.first.ranks * ((environment.threads or 1) + (loader.workers if loader else 0))
    trials = filter(None, [screening.looked.trial, *(each.trials[0] for each in rounds)])
    timings = [each.timing for trial in trials for each in trial.measurements if each.timing]
    in_turns = any(each.interleaved for each in rounds)
    return needed <= (environment.cpu_cores or 1) and waited_for_cores(timings, in_turns=in_turns)
