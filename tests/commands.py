"""Running the command line in this process, on workers that are real but started only once."""

import json
from pathlib import Path

import pytest

from stepwatch.cli import main


class Outcome:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err
        if "Saved in " in out:
            folder = out.split("Saved in ")[1].splitlines()[0]
            self.summary = json.loads(Path(folder, "summary.json").read_text())

    @property
    def results(self):
        return self.summary["results"]

    @property
    def trials(self):
        lines = Path(self.summary["folder"], "trials.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


def run_main(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return Outcome(exit.value.code, *capsys.readouterr())
