"""What is wrong with a run, from its logs alone."""

from stepwatch.analysis.history import History
from stepwatch.records.training import Finding


def diagnose(histories: list[History]) -> list[Finding]:
    return []
