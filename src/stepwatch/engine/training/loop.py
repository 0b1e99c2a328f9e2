"""One call of `fit`: epochs and steps, and what happens between them."""

import math
from contextlib import nullcontext
from typing import Any

from stepwatch.engine.nonfinite import StepInfo
from stepwatch.engine.optimizer_calls import quick_update
from stepwatch.engine.training.components import Components
from stepwatch.engine.training.evaluation import EvaluationInterrupted
from stepwatch.engine.training.loss_meters import Averages
from stepwatch.engine.training.metrics import MetricsLogger
from stepwatch.engine.training.nonfinite_policy import ids_of
from stepwatch.measure.counting import Count, add_counts, count_batch
from stepwatch.records.errors import UsageError
from stepwatch.records.fit import LOG_EVERY, FitOptions, parse_best
from stepwatch.records.run import Run
from stepwatch.records.training import TrainingSummary
from stepwatch.views.progress import TERMINAL_SECONDS

SAVE_SECONDS = 900.0
SHORTEST_UNSAVED_SECONDS = 2.0
"""Epochs that pass faster than this do not each get a checkpoint."""
POOL_EVERY = 500
"""The most steps whose losses wait in memory, however seldom they are logged."""

# What one rank can ask of all.
STOP, INTERRUPT, SAVE, NONFINITE = 1, 2, 4, 8
_NO_BATCH = Count(0, 0, 0)
_ORDER_MAY_DIFFER = (
    "The batches draw from a global random generator as they are read, so their order may differ from an unbroken "
    "run's. To keep it, give them a generator of their own, or state_dict and load_state_dict."
)


class TrainingLoop:
    """The loop, in which all ranks take the same path: what one alone can know is exchanged before it is acted on."""

    def __init__(self, components: Components, plan: FitOptions, run: Run) -> None:
        self._components, self._plan = components, plan
        self._step, self._loader, self._state = components.step, components.loader, components.state
        self._checkpointer, self._hooks = components.checkpointer, components.hooks
        self._ranks, self._clock = components.step.ranks, components.step.device.clock
        self._has_hooks = self._ranks.anyone(any(components.hooks.values()))
        self._checkpointer.check_storable()
        self._checkpointer.begin(smoke=plan.smoke)
        self._notes = self._checkpointer.resume() if plan.resume else None
        self._logger = MetricsLogger(components, plan, run)
        self._meter, self._say = self._logger.meter, self._logger.writer.progress.say

        self._log_every = plan.log_every or LOG_EVERY
        self._periods = [n for n in (self._log_every, POOL_EVERY, plan.checkpoint_every, plan.validate_every) if n]
        self._last_step = plan.steps or math.inf
        self._saved_time = self._due = self._clock()
        self._deadline = self._saved_time + (plan.seconds or math.inf)
        self._saved_position = self._position() if self._notes is not None else None
        self._by_clock = self._agreed = 0
        self._has_evaluated = False

    def run(self) -> tuple[TrainingSummary, bool]:
        logger, checkpointer = self._logger, self._checkpointer
        try:
            self._begin()
            try:
                self._train()
                if not self._agreed & INTERRUPT:
                    self._conclude()
            except EvaluationInterrupted:
                self._agreed |= INTERRUPT
            interrupted = bool(self._agreed & INTERRUPT)
            if self._saved_position != self._position() or self._has_hooks:
                self._save()
            if interrupted:
                self._say(f"Stopped, and saved at step {self._state.step:,}. To go on, run again with resume.")
            else:
                checkpointer.save_weights()
            checkpointer.totals, checkpointer.metrics_bytes = logger.totals(), logger.writer.size()
        except BaseException:
            if self._ranks.size == 1:
                self._keep_count()
            raise
        finally:
            self._loader.release()
            logger.close()
        self._ranks.anyone(False)  # Every log is closed.
        return logger.summarize(checkpointer.totals), interrupted

    def _keep_count(self) -> None:
        """Forget a step that an error cut short, so that a notebook's next call of `fit` takes it again."""
        if self._state.step > self._step.updates + self._step.skipped:
            self._state.step -= 1
            self._loader.give_back(self._step.check.info.first_batch)
        self._checkpointer.totals = self._logger.totals()

    def _begin(self) -> None:
        state, writer, resumed = self._state, self._logger.writer, self._notes is not None
        state.stopping, state.progress = False, state.epoch + self._loader.share_done()
        writer.start(
            state.step, self._checkpointer.metrics_bytes if resumed or not state.step else None, self._plan.tensorboard
        )
        if resumed:
            self._say(f"Resuming after step {state.step:,}.")
        for note in self._notes or ():
            writer.warn(note)
        if self._plan.resume and not resumed and not state.step and (files := self._checkpointer.earlier_files()):
            writer.warn(f"With no last.pt, the run starts from the beginning, and will replace {' and '.join(files)}.")
        if self._is_finished():
            self._say(f"Nothing to train: the run is at step {state.step:,} already. Ask for more epochs or steps.")
        self._step.lap, self._step.update = self._meter.lap, quick_update(self._step.optimizer)
        self._step.before_backward = self._before_backward if self._hooks["before_backward"] else None
        with self._loader.random_states.kept() if state.step else nullcontext():  # An unbroken run draws here once.
            self._call("on_run_start")

    def _train(self) -> None:
        state, loader = self._state, self._loader
        self._evaluate_if_due()  # One that a signal cut short.
        self._agree()
        while not self._agreed & (STOP | INTERRUPT) and not self._is_finished():
            before = self._components.losses.pooled
            if not loader.done:
                state.progress = float(state.epoch)
                self._components.losses.restart(Averages())
                self._call("on_epoch_start")
                if self._has_hooks and self._ranks.anyone(state.stopping):
                    self._components.losses.restart(before)
                    return
            self._meter.new_epoch()
            self._meter.lap("other")
            loader.open(state.epoch)
            if loader.may_differ:
                loader.may_differ = False
                self._logger.writer.warn(_ORDER_MAY_DIFFER)
            ran_out = self._take_steps()
            if not loader.done:
                if not state.step:
                    raise UsageError("The workload gave no batches. Check its data, its batch size and drop_last.")
                self._components.losses.restart(before)
                self._logger.writer.warn(f"The batches ran out after step {state.step:,}, so the run ends there.")
                return
            if ran_out or (not self._agreed & INTERRUPT and loader.is_spent()):
                self._end_epoch()

    def _take_steps(self) -> bool:
        """Train until the epoch ends (True) or the run does (False). Every line here is paid for at each step."""
        step, loader, state = self._step, self._loader, self._state
        policy, signals = self._components.policy, self._components.signals
        check, loss_weights, several = step.check, step.loss_weights, self._ranks.size > 1
        lap, end_step, clock = self._meter.lap, self._meter.end_step, self._clock
        count_of = count_batch if step.workload.count is None else step.workload.count_of
        accumulate, log_every, epoch, length = step.settings.accumulate, self._log_every, state.epoch, loader.length
        before, after = self._hooks["on_batch_start"], self._hooks["after_update"]
        next_event = self._next_event()
        while True:
            batches = loader.take(accumulate)
            lap("data")
            if several:
                micro_batches = loss_weights.divide(batches, self._requests())
                lap("other")
                if not micro_batches:
                    return True
            elif not batches:
                return True
            if len(batches) == 1:
                count, ids = count_of(batches[0]), [ids_of(batches[0])]
            else:
                count, ids = add_counts(map(count_of, batches)) if batches else _NO_BATCH, list(map(ids_of, batches))
            number = state.step = state.step + 1
            state.is_logging_step = number % log_every == 0
            if length:
                state.progress = epoch + min(loader.done / length, 1.0)
            check.info = info = StepInfo(number, epoch, loader.taken, count.samples, ids)
            policy.recent.append(info)
            loader.taken += len(batches)
            loader.done += loss_weights.batches_given if loader.stride > 1 else len(batches)
            if before:
                for hook in before:
                    hook(state, batches)
                lap("other")
            if not several:
                micro_batches = loss_weights.divide(batches)
            if policy.debugs:
                policy.remember_randomness()

            step.run(micro_batches)

            end_step(count)
            if check.found is not None:
                if check.waits:
                    policy.after_skip(micro_batches, self._say)
                    lap("other")
                elif not several:
                    policy.raise_if_any()
            del batches, micro_batches  # Or two steps' batches would be alive while the next is loaded.
            if after:
                for hook in after:
                    hook(state)
                lap("other")
            if several or number >= next_event or state.stopping or signals.received or clock() >= self._due:
                if self._between_steps():
                    return False
                next_event = self._next_event()
                lap("other")

    def _between_steps(self) -> bool:
        """Log, evaluate and save as they fall due. Returns whether the run ends here."""
        number, plan = self._state.step, self._plan
        if self._clock() >= self._due:
            self._logger.tick()
            self._read_clock()
        if self._ranks.size == 1 or self._has_hooks:
            self._agree()
        else:  # They came with the step's own exchange: a step late, and at no cost.
            self._act_on(self._step.loss_weights.flags)
        if number % self._log_every == 0:
            self._logger.log_step()
        elif number % POOL_EVERY == 0:
            self._components.losses.pool(wait=False)
        if not self._agreed & INTERRUPT:
            self._evaluate_if_due()
        if self._agreed & (STOP | INTERRUPT) or number >= self._last_step:
            return True
        if self._agreed & SAVE or (plan.checkpoint_every and number % plan.checkpoint_every == 0):
            self._save()
        return False

    def _end_epoch(self) -> None:
        state, checkpointer, plan = self._state, self._checkpointer, self._plan
        self._components.policy.raise_if_any()
        state.progress = state.epoch + 1.0
        means = self._components.losses.pool(wait=True).means()
        if plan.validate_every is None:
            self._evaluate()
            _, checkpointer.fresh_metric = self._metric()
        if self._step.lr_schedule is not None:
            name, _ = self._metric()
            on_training_loss = name is None and (self._components.evaluator is None or state.validation)
            metric = means.get("loss", means.get("train_loss")) if on_training_loss else checkpointer.fresh_metric
            self._step.lr_schedule.after_epoch(state.epoch + 1, metric)
        checkpointer.fresh_metric = None
        self._call("on_epoch_end")
        self._logger.log_epoch()
        self._loader.end_epoch()
        state.epoch += 1
        self._agree()
        if plan.checkpoint_every is None and not self._is_finished() and not self._agreed & (STOP | INTERRUPT):
            self._save_unless_recent()

    def _conclude(self) -> None:
        self._components.policy.raise_if_any()
        self._logger.log_step()
        self._evaluate()
        self._call("on_run_end")

    def _evaluate_if_due(self) -> None:
        number, every = self._state.step, self._plan.validate_every
        if every and number and number % every == 0 and self._checkpointer.evaluated_at != number:
            self._evaluate(for_scheduler=True)
            self._agree()

    def _evaluate(self, *, for_scheduler: bool = False) -> None:
        state, checkpointer, evaluator = self._state, self._checkpointer, self._components.evaluator
        if evaluator is None or checkpointer.evaluated_at == state.step:
            return
        self._components.policy.raise_if_any()
        if not self._has_evaluated and self._saved_position != self._position():
            self._save()  # A mistake in code that runs for the first time must not cost the epoch.
        self._has_evaluated = True
        with self._meter.pause(), self._loader.random_states.kept():
            self._call("on_evaluation_start")
            state.validation, checkpointer.evaluated_at = evaluator(self._plan.smoke), state.step
            self._call("on_evaluation_end")
        metric, value = self._metric()
        if for_scheduler:
            checkpointer.fresh_metric = value
        is_best = metric is not None and value is not None and checkpointer.is_best(metric, value)
        self._logger.log_validation(is_best)
        if is_best:
            self._save("best")

    def _metric(self) -> tuple[str | None, float | None]:
        """The metric that picks the best checkpoint, and its latest value."""
        metrics = self._state.validation
        metric = self._plan.best or next((f"min:{name}" for name in ("loss", "train_loss") if name in metrics), None)
        if metric is None or not metrics:
            return metric, None
        name, _ = parse_best(metric)
        if name not in metrics:
            raise UsageError(f"best names {name!r}, and the validation gives {', '.join(metrics)}. Name one of those.")
        return metric, metrics[name]

    def _save(self, name: str = "last") -> None:
        totals, metrics_bytes = self._logger.totals(), self._logger.writer.size()
        began = self._clock()  # The device has caught up by now.
        self._checkpointer.save(name, totals, metrics_bytes)
        self._logger.note_save(self._clock() - began)
        if name == "last":
            self._saved_time, self._saved_position = self._clock(), self._position()
            self._by_clock &= ~SAVE
            self._agreed &= ~SAVE

    def _save_unless_recent(self) -> None:
        is_old = self._clock() - self._saved_time >= SHORTEST_UNSAVED_SECONDS
        if self._saved_position is None or self._ranks.anyone(is_old):
            self._save()

    def _position(self) -> tuple[Any, ...]:
        return self._state.step, self._state.epoch, self._checkpointer.evaluated_at

    def _is_finished(self) -> bool:
        return self._state.step >= self._last_step or self._state.epoch >= (self._plan.epochs or math.inf)

    def _next_event(self) -> float:
        number = self._state.step
        return min(self._last_step, *[number + period - number % period for period in self._periods])

    def _read_clock(self) -> None:
        now = self._clock()
        self._due = min(now + TERMINAL_SECONDS, self._deadline)
        if now >= self._deadline:
            self._by_clock |= STOP
        if now - self._saved_time >= SAVE_SECONDS and self._plan.checkpoint_every is None:
            self._by_clock |= SAVE

    def _requests(self) -> int:
        stop = STOP if self._state.stopping else 0
        interrupt = INTERRUPT if self._components.signals.received else 0
        return self._by_clock | stop | interrupt | (0 if self._step.check.found is None else NONFINITE)

    def _agree(self) -> None:
        requests = 0
        for (bits,) in self._ranks.table(self._requests()):
            requests |= int(bits)
        self._act_on(requests)

    def _act_on(self, requests: int) -> None:
        self._agreed |= requests & ~NONFINITE
        if requests & NONFINITE:
            self._components.policy.raise_if_any()

    def _before_backward(self, *arguments: Any) -> None:
        for hook in self._hooks["before_backward"]:
            hook(self._state, *arguments)

    def _call(self, event: str) -> None:
        for hook in self._hooks[event]:
            self._logger.writer.progress.hide()
            hook(self._state)
