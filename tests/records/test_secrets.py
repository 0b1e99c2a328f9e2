"""Secrets are hidden however they are spelt, and innocent options stay readable."""

import json
import random
import re
import shlex
import shutil
import string
import time
from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch.records import secrets
from stepwatch.records.run import Run, to_json
from stepwatch.records.secrets import scrubbed, without_secrets
from stepwatch.records.steplog import Facts, LogReader, log_name
from stepwatch.views.document import Code, Headline, as_markdown

SAMPLES = Path(__file__).parents[1] / "samples"
NAMES = [
    *("token", "hf token", "use auth token", "access token", "neptune api token", "password", "db pass", "pwd"),
    *("api key", "comet key", "acme key", "client secret", "aws secret access key", "access key id", "passphrase"),
]
STYLES = [
    "_".join,
    "-".join,
    ".".join,
    lambda words: "_".join(words).upper(),
    lambda words: "".join(map(str.title, words)),
]
SPELLINGS = [
    "--{name} {value}",
    "-{name} {value}",
    "--{name}={value}",
    "+{name}={value}",
    "++logger.{name}={value}",
    "--opts LOGGER.{name} {value}",
    "--model-kwargs={name}={value}",
    "--set lr=0.1,{name}={value},seed=1",
    """--config '{{"lr": 0.1, "{name}": "{value}"}}'""",
    """--config "{{'{name}':'{value}'}}" """,
    "--config '{name}: {value}'",
    "--header 'X-{name}: {value}'",
    "--header 'Authorization: Bearer {value}'",
    "--header 'Authorization: Basic {value}'",
    "--header 'Cookie: theme=dark; session={value}'",
    "--data 'https://example.invalid/d.tar?part=1&{name}={value}&x=2'",
    "--data 'https://example.invalid/d?X-Amz-Expires=60&X-Amz-Signature={value}'",
    "--data 'https://example.invalid/d?sv=2022&sig={value}'",
    "--db postgres://me:{value}@example.invalid/runs",
    "--data s3://me:a/{value}@bucket/d",
    "--fetch 'curl -u me:{value} example.invalid'",
    "--user me:{value}",
    "--db-user=me@example.invalid:{value}",
    "--repo https://{value}@example.invalid/r.git",
    "--notify https://hooks.slack.com/services/T01/B02/{value}",
    "--from hf_{value}",
    "ghp_{value}",
    "sk-proj-{value}",
    "wandb login {value}",
]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", set())


def test_any_spelling_is_hidden_and_stays_hidden_when_quoted_back():
    generator = random.Random(0)
    for spelling in SPELLINGS * 30:
        secrets._remembered.clear()
        value = "".join(generator.choices(string.ascii_letters + string.digits, k=generator.randint(24, 40))) + "7x"
        name = generator.choice(STYLES)(generator.choice(NAMES).split())
        words = ["train.py", *shlex.split(spelling.format(name=name, value=value)), "--lr", "0.1"]
        if generator.random() < 0.5:
            words = [*generator.choice([["bash", "-c"], ["--vs"]]), shlex.join(words)]
        stored = " ".join(without_secrets(words))
        assert value[:8] not in stored and value[-8:] not in stored, stored
        assert "train.py " in stored and stored.endswith(" --lr 0.1"), stored
        assert value not in scrubbed(f"ValueError: {words!r}")
        whole = re.search(rf"(hf_|ghp_|sk-proj-)?{value}", " ".join(words))[0]
        assert scrubbed(f"401: {whole} was refused") == "401: *** was refused", words


def test_a_log_holds_what_scrubbing_each_record_would_give(tmp_path, monkeypatch):
    generator, run = random.Random(0), Run.create("meter", tmp_path)
    monkeypatch.setenv("ACME_API_KEY", "from9the9environment")
    keys = ["loss", "token", "apiKey", "train.py:12", "pass"]
    values = [0.5, 1234567, "steady", "a.py:3", 'say "no"', "größe", "\udc80", "see from9the9environment", tmp_path]
    values += [spelling.format(name="token", value="aB3" * 9) for spelling in SPELLINGS]
    for number in range(500):
        record = {generator.choice(keys): [generator.choice(values)] for _ in range(generator.randint(1, 2))}
        secrets._remembered.clear()
        run.append(f"{number}.jsonl", record)
        secrets._remembered.clear()
        assert list(run.read(f"{number}.jsonl", dict)) == [json.loads(to_json(record))]


@pytest.mark.parametrize("password", ["hunter", "correct horse battery", "p@ss/w&rd,1", 'it\'s "odd"\\', "größe#1"])
def test_a_password_is_hidden_whole_however_a_message_escapes_it(password):
    assert without_secrets(["--password", password, f"db.password={password}"]) == [
        "--password",
        "***",
        "db.password=***",
    ]
    assert scrubbed(f"{password} {json.dumps(password)} {password!r}").replace("'", '"') == '*** "***" "***"'


@pytest.mark.parametrize(
    "spelling", ["--user me:{}", "-u me:{}", "--proxy-user=me:{}", "db.login=me:{}", "--key {}", "--key={}", "--pw {}"]
)
@pytest.mark.parametrize("password", ["swordfish", "correct-horse"])
def test_a_password_that_reads_as_words_is_known_by_its_flag(spelling, password):
    line = spelling.format(password)
    assert password not in scrubbed(f"unrecognized arguments: {line}")
    for words in (line.split(), ["bash", "-c", f"train.py {line}"]):
        secrets._remembered.clear()
        assert password not in " ".join(without_secrets(words))
        assert scrubbed(f"401: {password} was refused") == "401: *** was refused"


@pytest.mark.parametrize(
    "line",
    [
        "--tokenizer gpt2 --tokenizer-name t5_v1x1 --max-tokens 500000 --token-dropout 0.1 --num-token 512",
        "--pad-token PAD --eos_token '</s>' --image-token '<image>' --my-token '[MASK]' --pad-token-id 0",
        "--key-dim 64 --sort-key val/loss --label_key ImageID --key top1 --prune-key layer1.0.weight --monkey x9y8z7",
        "--use-token --lr 1 --use_auth_token True --two-pass fast --bypass a1b2c3 --password-file /run/pw",
        "http://127.0.0.1:80/a@b ssh://git@example.invalid/r.git 'https://example.invalid/d?rev=8f3a9c0d8f3a9c0d'",
        "python -u train.py --user alice --user 1000:1000 -u https://example.invalid --key val/loss --key fc1.weight",
        "--name sk-learn-baseline-for-the-paper --resume runs/hf_model_with_a_very_long_name --seed 123456789",
    ],
)
def test_innocent_options_stay_readable(line):
    assert without_secrets(shlex.split(line)) == shlex.split(line)
    assert scrubbed(line) == line


@pytest.mark.parametrize(
    "message",
    [
        "Unexpected token: comma. The forward pass: slow. Set HF_TOKEN before running.",
        "KeyError: 'fc1.weight'. Missing key(s): \"head.bias\"; sorted(rows, key=lambda row: row[0])",
        "error: argument --token: expected one argument; the bearer of bad news",
    ],
)
def test_ordinary_messages_stay_whole(message):
    assert scrubbed(message) == message


def test_a_log_with_a_new_secret_in_each_line():
    assert scrubbed("".join(f"token=x{line}yz0\n" for line in range(20_000))) == "token=***\n" * 20_000
    assert len(secrets._remembered) < 1000


def test_a_usage_line_teaches_nothing():
    scrubbed("usage: train.py [--password PASSWORD] [--api-key API_KEY]")
    assert scrubbed("Set PASSWORD or API_KEY.") == "Set PASSWORD or API_KEY."


def test_a_password_that_is_one_of_our_words_leaves_records_readable():
    without_secrets(["--password", "inference"])
    stored = json.loads(to_json({"mode": "inference", "error": "Wrong: inference", "metrics": {"pass": 0.5}}))
    assert stored == {"mode": "inference", "error": "Wrong: ***", "metrics": {"pass": 0.5}}


def test_logs_and_markdown_are_scrubbed(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--comet_key", "a_b_c123"])
    run = Run.create("meter", tmp_path)
    run.append(log_name(0), Facts(notes=["A guard failed on 'a_b_c123'"]))
    assert LogReader(tmp_path, 0).read() == [Facts(notes=["A guard failed on '***'"])]
    assert "c123" not in as_markdown([Headline("a_b_c123"), Code("a_b_c123"), ["a_b_c123"]])


def test_a_report_hides_what_an_earlier_release_stored(tmp_path):
    run = shutil.copytree(SAMPLES / "compare-v1", tmp_path / "run")
    for name, key, value in [
        ("run.json", "arguments", ["compare", "+api_key=k3y4u2"]),
        ("summary.json", "notes", ["k3y4u2"]),
    ]:
        (run / name).write_text(json.dumps(json.loads((run / name).read_text()) | {key: value}))
    sw.report(run, html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "+api_key=***" in page and "k3y4u2" not in page


@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "token=",
        "token=<",
        'key:"',
        "key: ",
        "://",
        "://a:",
        "eyJ",
        "hf_",
        " ",
        "\\",
        "PRIVATE KEY-----",
        "key='a ",
        "--key a ",
    ],
)
def test_the_time_is_linear(piece):
    text, began = piece * (100_000 // len(piece)), time.process_time()
    without_secrets([text])
    assert time.process_time() - began < 3  # A quadratic scan takes minutes.
