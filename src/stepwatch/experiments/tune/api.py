"""`tune`: what makes this faster without spoiling the result?"""

import dataclasses
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec

from stepwatch.experiments.containment import note_containment, sandbox_for
from stepwatch.experiments.jobs import JobFailed, run_job
from stepwatch.experiments.pool import WorkerPool
from stepwatch.experiments.request import Request, split_options
from stepwatch.experiments.running_arm import ArmFailed, Launcher
from stepwatch.experiments.subject import Subject
from stepwatch.experiments.tune import evidence, search_space
from stepwatch.experiments.tune.attempts import Attempts
from stepwatch.experiments.tune.budget import Budget
from stepwatch.experiments.tune.conclusion import conclude, finalists
from stepwatch.experiments.tune.confirmation import FEWEST_ROUNDS, Confirmation
from stepwatch.experiments.tune.first_look import FirstLook
from stepwatch.experiments.tune.notes import notes_on
from stepwatch.experiments.tune.search import Candidate, Search
from stepwatch.records.compare import ROUNDS, Round
from stepwatch.records.errors import Interrupted, UsageError
from stepwatch.records.files import write_atomically
from stepwatch.records.flops import Peak
from stepwatch.records.run import MANIFEST, Run, as_stored, check_outputs
from stepwatch.records.settings import Settings
from stepwatch.records.trials import ArmSpec
from stepwatch.records.tune import TUNED_FILE, TuneOptions, TuneTrial
from stepwatch.views.progress import StatusLine
from stepwatch.views.results import TuneSummary
from stepwatch.views.tune import settings_file, trial_line

_MOST_INTERPRETERS = 5
_MOST_CONFIRMING_SHARE = 0.6
_PEAK_SECONDS = 2
# The order of a set of strings, and so many a vocabulary, follows the hash seed.
_SEEDED_ALIKE = {"PYTHONHASHSEED": "0"}


def tune(
    workload: str | Callable[..., Any], *, settings: Settings | str | Path | None = None, **options: Any
) -> TuneSummary:
    """Search for faster settings, check their numerics, and measure the winner afresh.

    `options` are the command's flags: `budget=300`, `numerics="close"`, `save="tuned.toml"`. The result's `settings`
    go into `Settings(**...)`. Wrong input raises UsageError. If the workload fails, `error` is set.
    """
    script: Any = workload if isinstance(workload, list) else ()  # Release 0.1.0 took a list for a command line.
    return run_tune(Request([workload], *split_options(TuneOptions, settings, options), script))


def run_tune(request: Request[TuneOptions]) -> TuneSummary:
    started, options = time.monotonic(), request.options
    check_outputs(options)
    with ExitStack() as stack:
        status = stack.enter_context(StatusLine())
        if options.try_ and not request.script:
            raise UsageError("--try adds flags to a script's command line, and this is a workload. Leave it out.")
        if options.patch and not request.script:
            raise UsageError("--patch edits a script, and this is a workload. Use --save, and give fit that file.")
        subject = request.subject(("batch_size", "change_batch"), mode=options.bench, batch_size=options.batch_size)
        identity = _identity(subject, options)
        resumed = _run_to_resume(options, identity)
        sandbox = stack.enter_context(sandbox_for(subject.arms, options, status))
        status.show("Starting workers")
        pool = stack.enter_context(WorkerPool(_MOST_INTERPRETERS, subject.preload(subject.arms), _SEEDED_ALIKE))
        pool.launch(2)
        subject.check(subject.arms, pool, options.timeout, loads=True)
        if len(subject.arms) > 1:
            raise UsageError(f"tune takes one workload, and {request.workloads[0]} matches {len(subject.arms)}.")
        for warning in subject.warnings:
            status.say(f"Warning: {warning}")
        pool.settle()
        launcher = stack.enter_context(Launcher(pool, options.timeout, sandbox=sandbox))
        run = resumed or Run.create("tune", options.out, arguments=request.arguments, request=identity)
        return Tuning(subject, options, launcher, run, status, started).complete()


def _identity(subject: Subject, options: TuneOptions) -> Any:
    """What must be the same for an earlier tuning's trials to count."""
    arm = subject.arms[0]
    asked = {name: getattr(options, name) for name in ("bench", "batch_size", "job_epochs", "job_steps")}
    return as_stored({"workload": arm.label, "settings": arm.settings.changes(), "options": arm.options, **asked})


def _run_to_resume(options: TuneOptions, identity: Any) -> Run | None:
    if not options.resume:
        return None
    runs = Run.saved() if options.out is None else [Run.open(options.out)] if (options.out / MANIFEST).exists() else []
    found = next((run for run in runs if run.manifest.command == "tune" and run.manifest.request == identity), None)
    if runs and found is None and options.out is not None:
        raise UsageError(f"{options.out} holds a run of another command line. Repeat that, or choose another --out.")
    return found


class Tuning:
    def __init__(
        self, subject: Subject, options: TuneOptions, launcher: Launcher, run: Run, status: StatusLine, started: float
    ) -> None:
        self._subject, self._options, self._launcher = subject, options, launcher
        self._run, self._status, self._started = run, status, started
        self._doing, self._budget = "baseline", Budget(options.budget, started, launcher.clock, status.say)
        launcher.report = self._report
        [baseline] = subject.arms
        self._summary = TuneSummary(
            environment=subject.environment,
            workload=baseline.label,
            is_script=subject.is_script,
            is_function=baseline.name.pickled is not None,
            mode=options.bench,
            settings=dataclasses.asdict(baseline.settings),
            folder=str(run.folder),
        )

    def complete(self) -> TuneSummary:
        summary = self._summary
        try:
            look = FirstLook(self._subject, self._options, self._launcher, self._run, self._budget, summary.notes)
            self._screening = look.at_script() if self._subject.is_script else look.at_workload()
            summary.job = look.at_job(self._screening)
            summary.environment = self._screening.survey.environment
            self._search_and_confirm()
        except KeyboardInterrupt:
            raise Interrupted(self._save()) from None
        except ArmFailed as failed:
            if failed.failure.kind == "usage" and not summary.trials:
                shutil.rmtree(self._run.folder / evidence.PROFILE_FOLDER, ignore_errors=True)
                self._run.discard()
                raise UsageError(failed.failure.message) from None
            summary.error = f"The baseline failed. {failed.failure.message}"
            summary.traceback = failed.failure.traceback
        summary.complete = True
        return self._save()

    def _search_and_confirm(self) -> None:
        screening, options, summary = self._screening, self._options, self._summary
        catalogue = [*search_space.asked_options(options.try_ or ()), *search_space.OPTIONS]
        attempts = Attempts(self._run, screening.first.sources)
        search = Search(screening, catalogue, options, self._budget, attempts, self._note_progress)
        search.run()
        self._launcher.close_all()
        summary.untried, summary.skipped = list(dict.fromkeys(search.untried)), search.skipped
        confirmation, self._doing = None, "measuring the winner afresh"
        if candidates := finalists(search, options.numerics):
            confirmation = self._confirm(search, candidates)
        summary.notes += notes_on(screening, search, confirmation.rounds if confirmation else [], options)
        concluded = conclude(summary, search, confirmation, options.numerics, screening.baseline.settings)
        if concluded is None:
            summary.error = (
                f"Nothing that was tried fits in {options.memory_limit}. Raise --memory-limit, or lower the batch size."
            )
            return
        if all(trial.outcome == "out_of_time" for trial in summary.trials) and (summary.trials or summary.untried):
            summary.error = (
                "No candidate finished its trial in time, so nothing is known. Raise --budget, and add --resume."
            )
            summary.speedup = summary.job_speedup = None
            return
        winner, settings = concluded
        self._add_utilisation(settings)
        keeps_file = not summary.gains and options.save is not None and options.save.is_file()
        if keeps_file:
            summary.notes.append(f"{options.save} is left as it was.")
        for path in filter(None, (self._run.folder / TUNED_FILE, None if keeps_file else options.save)):
            write_atomically(path, settings_file(summary, settings))
            summary.saved_to = str(path)
        if options.patch is not None:
            self._write_patch(options.patch, winner, settings, search.judge.check.repeats_exactly is not False)

    def _write_patch(self, path: Path, winner: Candidate, settings: Settings, repeats_exactly: bool) -> None:
        from stepwatch.experiments.tune.patch import NoPatch, Patcher  # libcst is slow to import.

        summary, self._doing = self._summary, "checking the patched script"
        try:
            if not (summary.gains and settings.changes()):
                raise NoPatch("no setting was found to make it faster")
            patch, diff = Patcher(self._screening, winner, settings, repeats_exactly=repeats_exactly).checked_patch()
        except Exception as error:  # Whatever it is, the tuning's result must still be saved.
            reason = error if isinstance(error, NoPatch) else f"making it failed with {error!r:.200}"
            kept = f" {path} is left as it was." if path.is_file() else ""
            summary.notes.append(f"There is no patch, because {reason}.{kept}")
            return
        write_atomically(path, diff)
        summary.patch, patch.saved_to = patch, str(path)

    def _confirm(self, search: Search, candidates: list[Candidate]) -> Confirmation:
        budget = self._budget
        afterwards = _PEAK_SECONDS + (candidates[0].trial.seconds if self._options.patch else 0)
        seconds = min(budget.left - afterwards, _MOST_CONFIRMING_SHARE * budget.seconds)
        confirmation = Confirmation(self._screening, search.baseline, candidates, seconds)
        first = confirmation.first_round(was_only_candidate=len(search.trials) == 1)
        one_round = sum(each.trial.seconds for each in confirmation.measured)
        budget.need((FEWEST_ROUNDS - len(first)) * one_round)
        budget.expect(max(seconds, (FEWEST_ROUNDS - len(first)) * one_round), afterwards)
        (self._run.folder / ROUNDS).unlink(missing_ok=True)  # Those of an interrupted tuning.

        def after_round(latest: Round, needs_another: bool) -> None:
            self._run.append(ROUNDS, latest)
            if needs_another:
                budget.need(latest.seconds)

        confirmation.run(first, after_round)
        return confirmation

    def _add_utilisation(self, settings: Settings) -> None:
        summary, flops = self._summary, self._screening.survey.flops_per_step
        if not flops or not summary.step_time_ms or summary.batch_size or self._screening.first.period > 1:
            return
        summary.flops_per_sec = flops / summary.step_time_ms * 1000
        with suppress(JobFailed):
            request = (settings, self._screening.survey.convolution_share)
            answer = run_job(self._launcher.pool[0], "flops:peak_under", request, timeout=self._options.timeout)
            peak = msgspec.convert(answer, Peak)
            summary.peak_flops_per_sec, summary.peak_source = peak.flops_per_sec, peak.source
            summary.utilisation = (
                summary.flops_per_sec / peak.flops_per_sec if summary.flops_per_sec <= peak.flops_per_sec else None
            )

    def _note_progress(self, news: str | TuneTrial) -> None:
        if isinstance(news, str):
            self._doing = news
            return
        self._summary.trials.append(news)
        self._status.say(trial_line(news))
        self._run.write_summary(self._summary)

    def _report(self, spec: ArmSpec, progress: dict[str, Any]) -> None:
        doing = "profile" if spec.profiling else self._doing
        self._status.show(f"{doing}: {progress['stage']} (about {self._budget.expected_left:.0f} s left)")

    def _save(self) -> TuneSummary:
        self._launcher.close_all()
        note_containment(self._summary, self._launcher.sandbox)
        self._summary.budget_sec, self._summary.budget_needed_sec = self._budget.seconds, self._budget.needed
        self._summary.elapsed_sec = self._launcher.clock() - self._started
        self._run.write_summary(self._summary, also_to=self._options.json)
        return self._summary
