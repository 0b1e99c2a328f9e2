"""Trustworthy speed, memory and FLOP figures for PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Imported on first use, so that `import stepwatch` and `--help` never wait for torch.
_HOMES = {
    "BenchResult": "records.bench",
    "BenchSummary": "views.results",
    "ClassificationLoss": "engine.classification",
    "CompareSummary": "views.results",
    "Count": "measure.counting",
    "Ensemble": "engine.ensemble",
    "FlopCount": "records.flops",
    "Hook": "engine.hooks",
    "Meter": "measure.meter",
    "NonFiniteError": "records.fit",
    "Report": "experiments.report",
    "Settings": "records.settings",
    "Trainer": "engine.trainer",
    "TrainingError": "records.fit",
    "TrainingState": "engine.hooks",
    "TrainingSummary": "views.results",
    "TuneSummary": "views.results",
    "UsageError": "records.errors",
    "Workload": "engine.workload",
    "bench": "experiments.bench",
    "compare": "experiments.compare",
    "count_flops": "measure.flops",
    "mean_loss": "engine.several",
    "report": "experiments.report",
    "tune": "experiments.tune",
}
__all__ = [
    "BenchResult",
    "BenchSummary",
    "ClassificationLoss",
    "CompareSummary",
    "Count",
    "Ensemble",
    "FlopCount",
    "Hook",
    "Meter",
    "NonFiniteError",
    "Report",
    "Settings",
    "Trainer",
    "TrainingError",
    "TrainingState",
    "TrainingSummary",
    "TuneSummary",
    "UsageError",
    "Workload",
    "bench",
    "compare",
    "count_flops",
    "mean_loss",
    "report",
    "tune",
]

if TYPE_CHECKING:
    from stepwatch.engine.classification import ClassificationLoss
    from stepwatch.engine.ensemble import Ensemble
    from stepwatch.engine.hooks import Hook, TrainingState
    from stepwatch.engine.several import mean_loss
    from stepwatch.engine.trainer import Trainer
    from stepwatch.engine.workload import Workload
    from stepwatch.experiments.bench import bench
    from stepwatch.experiments.compare import compare
    from stepwatch.experiments.report import Report, report
    from stepwatch.experiments.tune import tune
    from stepwatch.measure.counting import Count
    from stepwatch.measure.flops import count_flops
    from stepwatch.measure.meter import Meter
    from stepwatch.records.bench import BenchResult
    from stepwatch.records.errors import UsageError
    from stepwatch.records.fit import NonFiniteError, TrainingError
    from stepwatch.records.flops import FlopCount
    from stepwatch.records.settings import Settings
    from stepwatch.views.results import BenchSummary, CompareSummary, TrainingSummary, TuneSummary
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"stepwatch.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
