"""Compare Stepwatch's counts with a benchmark table published by timm.

    python benchmarks/timm_counts.py TABLE.csv

Exits with 1 when under 90% of the sampled rows agree on parameters, GMACs and activations together.
"""

import argparse
import csv
import random
import re
import sys
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import timm
import timm.utils
import torch
from torch import nn

from stepwatch.measure.flops import count_flops, without_weights

TARGET = 0.9
COLUMNS = ("param_count", "infer_gmacs", "infer_macts")
Row = dict[str, str]


def sample(table: Path, size: int, seed: int) -> list[Row]:
    """Rows drawn from each family of names in turn, so that the large families do not crowd out the others."""
    with table.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if all(row.get(column) for column in COLUMNS)]
    rows = [row for row in rows if timm.is_model(row["model"])]
    random.Random(seed).shuffle(rows)
    families = defaultdict(list)
    for row in rows:
        families[re.match(r"[a-zA-Z]*", row["model"])[0]].append(row)
    return [row for turn in zip_longest(*families.values()) for row in turn if row][:size]


def figures(row: Row, *, reparam: bool = False) -> tuple[float, ...]:
    """Our counts, in the table's columns and units."""

    def build() -> nn.Module:
        model = timm.create_model(row["model"]).eval()
        return timm.utils.reparameterize_model(model, inplace=True) if reparam else model

    def count(model: nn.Module, device: torch.device):
        side = int(float(row["infer_img_size"]))
        return count_flops(model, torch.zeros(1, 3, side, side, device=device))

    counted = without_weights(build, count) or count(build(), torch.device("cpu"))
    return counted.parameters / 1e6, counted.forward / 2e9, counted.activations / 1e6


def agreement(row: Row, ours: tuple[float, ...]) -> list[bool]:
    parameters, *others = (float(row[column]) for column in COLUMNS)
    close = [abs(mine - theirs) <= max(0.02 * theirs, 0.02) for mine, theirs in zip(ours[1:], others, strict=True)]
    return [round(ours[0], 2) == parameters, *close]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = sample(options.table, options.rows, options.seed)
    if not rows:
        parser.error(f"{options.table} has no row with {', '.join(COLUMNS)} for a model that timm knows")

    verdicts, after_reparam = [], 0
    for row in rows:
        ours = figures(row)
        verdicts.append(agreement(row, ours))
        if not all(verdicts[-1]):
            fused = all(agreement(row, figures(row, reparam=True)))
            after_reparam += fused
            differences = (
                f"{column} {mine:.2f}, published {row[column]}"
                for column, mine, agrees in zip(COLUMNS, ours, verdicts[-1], strict=True)
                if not agrees
            )
            note = " (agrees once reparameterised)" if fused else ""
            print(f"{row['model']} at {row['infer_img_size']}: {'; '.join(differences)}{note}", flush=True)

    print(f"\n{len(rows)} rows, seed {options.seed}, torch {torch.__version__}, timm {timm.__version__}")
    for column, agreed in zip(COLUMNS, zip(*verdicts, strict=True), strict=True):
        print(f"{column}: {sum(agreed) / len(rows):.1%}")
    share = sum(map(all, verdicts)) / len(rows)
    print(f"all three: {share:.1%} (target {TARGET:.0%}); {after_reparam} of the misses agree once reparameterised")
    return 0 if share >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
