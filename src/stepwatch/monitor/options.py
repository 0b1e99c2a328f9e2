"""What `watch` tells the probe in each process that it starts, through one environment variable."""

import msgspec

VARIABLE = "STEPWATCH_PROBE"
ATTACHED = "attached"
"""An empty file in the run's folder, left by any process that imported torch."""


class ProbeOptions(msgspec.Struct, kw_only=True, frozen=True):
    folder: str
    trace_steps: int | None = None
