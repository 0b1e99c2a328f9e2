"""Whether `watch` names planted causes, finds nothing in healthy runs, and agrees with a script's own count and clock.

python benchmarks/watch_findings.py [--keep FOLDER] [planted] [healthy] [STYLE:CAUSE ...]

The scripts are in watch_scripts.py. The machine need not be idle: findings are meant to hold through noise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = str(Path(__file__).absolute().with_name("watch_scripts.py"))
SECONDS = 3
TORCHRUN = ["--", "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
PLANTED = {
    "input_bound": ["classifier", "gpt", "gan", "lightning"],
    "stall": ["classifier", "gpt", "transformers", "ddp"],
    "straggler": ["ddp"],
    "memory_growth": ["gan", "lightning"],
    "slowdown": ["classifier", "gpt"],
    "anomaly_mode": ["gpt", "transformers"],
    "recompiles": ["gpt"],
    "oversubscribed": ["classifier"],
}
HEALTHY = {"classifier": 5, "gpt": 5, "gan": 4, "ddp": 2, "lightning": 2, "transformers": 2}
SETS = {
    "planted": [f"{style}:{cause}" for cause, styles in PLANTED.items() for style in styles],
    "healthy": [f"{style}:none" for style, runs in HEALTHY.items() for _ in range(runs)],
}


def check(style, cause, folder):
    """Whether the cause was named, the other findings, whether the counts are exact, and the rate's relative error."""
    launcher = [*TORCHRUN, "--local-addr=127.0.0.1"] if style == "ddp" else []
    command = [
        sys.executable,
        "-m",
        "stepwatch",
        "watch",
        "--out",
        "run",
        *launcher,
        SCRIPT,
        style,
        cause,
        f"{SECONDS}",
    ]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    Path(folder, "stderr.txt").write_text(done.stderr)
    if done.returncode:
        sys.exit(done.stderr)
    summary = json.loads(Path(folder, "run/summary.json").read_text())
    ranks = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("truth-*.json"))]
    ends, warmup = ranks[0]["ends"], summary["warmup_steps"]
    exact = (summary["steps"], summary["samples"]) == (len(ends), sum(sum(rank["sizes"]) for rank in ranks))
    rate = sum(sum(rank["sizes"][warmup:]) for rank in ranks) / (ends[-1] - ends[warmup - 1])
    kinds = [finding["kind"] for finding in summary["findings"]]
    return cause in kinds, [kind for kind in kinds if kind != cause], exact, summary["samples_per_sec"] / rate - 1


def main(names, home):
    results = []
    for name in names:
        style, cause = name.split(":")
        named, others, exact, error = check(style, cause, tempfile.mkdtemp(prefix=f"{style}-{cause}-", dir=home))
        results.append((cause, named, others, exact, abs(error)))
        verdict = "" if cause == "none" else "named" if named else "MISSED"
        counts = "exact" if exact else "WRONG"
        print(f"{name:28}{verdict:8}counts {counts}, rate {error:+.2%}, other findings {others}", flush=True)
    causes, named, others, exact, errors = zip(*results, strict=True)
    healthy = [found for cause, found in zip(causes, others, strict=True) if cause == "none"]
    print(f"Causes named: {sum(named)} of {len(causes) - len(healthy)}")
    print(f"Healthy runs with a finding: {sum(map(bool, healthy))} of {len(healthy)}")
    print(f"Exact counts: {sum(exact)} of {len(exact)}. Largest error of the rate: {max(errors):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SETS))
    parser.add_argument("--keep", help="an existing folder to leave the runs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main([each for name in options.names for each in SETS.get(name, [name])], options.keep or scratch)
