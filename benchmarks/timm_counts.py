"""Compare Stepwatch's counts with a benchmark table published by timm.

    python benchmarks/timm_counts.py TABLE.csv

The target is agreement on parameters, GMACs and activations together for 90% of rows. Each miss is printed with its
cause. The published counts are fvcore's, so it is run on the misses, with real weights.
"""

import argparse
import csv
import random
import re
from collections import Counter, defaultdict
from itertools import zip_longest
from pathlib import Path

import timm
import timm.utils
import torch
from torch import nn

from stepwatch import FlopCount
from stepwatch.measure.flops import count_flops, count_with, without_weights

CPU = torch.device("cpu")
COLUMNS = ("param_count", "infer_gmacs", "infer_macts")
Row = dict[str, str]


def sample(table: Path, size: int, seed: int, *, uniform: bool) -> list[Row]:
    """Rows drawn uniformly, or from each family of names in turn so that large families crowd out no others."""
    with table.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if all(row.get(column) for column in COLUMNS)]
    rows = [row for row in rows if timm.is_model(row["model"])]
    random.Random(seed).shuffle(rows)
    if uniform:
        return rows[:size]
    families = defaultdict(list)
    for row in rows:
        families[re.match(r"[a-zA-Z]*", row["model"])[0]].append(row)
    return [row for turn in zip_longest(*families.values()) for row in turn if row][:size]


def image(row: Row, device: torch.device) -> torch.Tensor:
    side = int(float(row["infer_img_size"]))
    return torch.zeros(1, 3, side, side, device=device)


def count_row(row: Row, *, reparam: bool = False) -> FlopCount:
    def build() -> nn.Module:
        model = timm.create_model(row["model"]).eval()
        return timm.utils.reparameterize_model(model, inplace=True) if reparam else model

    def count(model: nn.Module, device: torch.device) -> FlopCount:
        return count_flops(model, image(row, device))

    return without_weights(build, count) or count(build(), CPU)


def figures(counted: FlopCount) -> tuple[float, ...]:
    """A count in the table's columns and units."""
    return counted.parameters / 1e6, counted.forward / 2e9, counted.activations / 1e6


def agreement(row: Row, counted: FlopCount) -> list[bool]:
    (ours, theirs), *others = zip(figures(counted), (float(row[column]) for column in COLUMNS), strict=True)
    return [round(ours, 2) == theirs, *(abs(ours - theirs) <= max(0.02 * theirs, 0.02) for ours, theirs in others)]


def cause_of_miss(row: Row, counted: FlopCount) -> str:
    if all(agreement(row, count_row(row, reparam=True))):
        return "published after reparameterisation"
    if counted.parameters > 400e6:
        return "too large to check with fvcore"
    fused = timm.layers.use_fused_attn()
    timm.layers.set_fused_attn(False)  # fvcore cannot count fused attention
    theirs = count_with("fvcore", timm.create_model(row["model"]).eval(), (image(row, CPU),))
    timm.layers.set_fused_attn(fused)
    if not all(agreement(row, theirs)):
        return "fvcore disagrees with the table too"
    if theirs.uncounted:
        return f"fvcore skips {', '.join(theirs.uncounted)}"
    return "fvcore's rule gives the published figure"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--uniform", action="store_true", help="draw rows without regard to their family")
    options = parser.parse_args()
    rows = sample(options.table, options.rows, options.seed, uniform=options.uniform)
    if not rows:
        parser.error(f"{options.table} has no row with {', '.join(COLUMNS)} for a model that timm knows")

    verdicts, causes = [], Counter()
    for row in rows:
        counted = count_row(row)
        verdicts.append(agreement(row, counted))
        if not all(verdicts[-1]):
            cause = cause_of_miss(row, counted)
            causes[cause] += 1
            differences = (
                f"{column} {ours:.2f}, published {row[column]}"
                for column, ours, agrees in zip(COLUMNS, figures(counted), verdicts[-1], strict=True)
                if not agrees
            )
            print(f"{row['model']} at {row['infer_img_size']}: {'; '.join(differences)} ({cause})", flush=True)

    print(f"\n{len(rows)} rows, seed {options.seed}, torch {torch.__version__}, timm {timm.__version__}")
    for column, agreed in zip(COLUMNS, zip(*verdicts, strict=True), strict=True):
        print(f"{column}: {sum(agreed) / len(rows):.1%}")
    print(f"all three: {sum(map(all, verdicts)) / len(rows):.1%}")
    for cause, misses in causes.most_common():
        print(f"{misses} missed: {cause}")


if __name__ == "__main__":
    main()
