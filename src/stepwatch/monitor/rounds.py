"""Updates become steps. A step is a round, which ends when every optimizer has had its turn or one comes up again."""

from stepwatch.monitor.models import Models
from stepwatch.monitor.options import ProbeOptions
from stepwatch.monitor.output import Output
from stepwatch.monitor.tally import UNKNOWN, Tally
from stepwatch.monitor.timeline import Timeline
from stepwatch.records.steplog import Facts


class Rounds:
    def __init__(self, options: ProbeOptions, facts: Facts, models: Models, tally: Tally) -> None:
        self._options, self._facts, self._models, self._tally = options, facts, models, tally
        self.output: Output | None = None
        self.begun = 0
        self._turns: set[int] = set()
        self._count = self._fetched_count = UNKNOWN

    def updated(self, line: Timeline, stepped: list[int]) -> None:
        """The optimizers with these ids have just had a turn."""
        turns, optimizers = self._turns, self._models.optimizers
        if not turns.isdisjoint(stepped):
            self.end(line)
        if turns:
            count = self._tally.extend_step(self._count)
        else:
            count = self._tally.open_step()
            self.begun += 1
        self._count = count
        self._fetched_count = count if count[1] is None else line.recorder.fetched(count)
        line.updated()
        turns.update(stepped)
        if self.output is None:
            self.output = Output(self._options, line.recorder, self._facts, self._models.parameters())
        if len(turns) >= len(optimizers) and turns.issuperset(list(optimizers)):
            self.end(line)

    def end(self, line: Timeline) -> None:
        """End the round in progress, if there is one, at its last update."""
        if self._turns and self.output is not None:
            tally, facts = self._tally, self._facts
            facts.loader = tally.loader
            facts.counted_at = "loader" if tally.by_loader >= tally.by_model else "model"
            self.output.end_step(line.cut, self._fetched_count)
            self._turns.clear()
            line.step_taken()
