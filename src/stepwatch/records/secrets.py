"""Keeping secrets out of what is stored, since run folders get shared.

A secret is recognised by the name before it, by its place in a URL or a header, or by its shape. Its value is then
remembered for the life of the process, and hidden wherever else it turns up, as when an exception quotes it.
Every repeat in the patterns is bounded or possessive, so that the time is linear in the length of the text.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec

HIDDEN = "***"
_STRING_OR_COMMENT = re.compile(
    r"""("{3}|'{3})(?:\\.|[^\\])*?(?:\1|\Z)|(["'])(?:\\.|[^\\\n])*?(?:\2|$)|#[^\n]*""", re.DOTALL | re.MULTILINE
)
_SHORTEST_REMEMBERED = 6  # A shorter value would be found in innocent words.
_MOST_LEARNED = 200  # A log may have a new `key=` in each line, and each value costs a pass over it.
_is_own_word = re.compile("[a-z_]*").fullmatch

# Names, once they are in snake_case. Their last word decides, so --tokenizer and --key-dim are none of these.
_OWNERS = (
    "api|access|secret|private|auth|app|client|account|service|subscription|licen[cs]e|encryption|signing|master|ssh"
    "|db|smtp|aws|azure|wandb|comet|neptune|clearml|mlflow|hf|hub|kaggle|roboflow|openai|anthropic"
)
_SECRET_NAME = re.compile(
    rf"(passw(or)?d|passphrase|secrets?|credentials?|token|cookie|_pwd|^pass|({_OWNERS})_?(keys?|key_id|pass))$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|pass|pwd|pw|auth|pat|sig|signature|sas|jwt|dsn|login|authorization)$")
_BARE_FLAG = re.compile(r"--?(key|pwd?|auth|pat|jwt)", re.IGNORECASE)
_LOGIN_NAME = re.compile(r"(^|_)(u|user|username|userinfo|userpass|creds?|auth|login|account)$")
_INNOCENT_NAME = re.compile(
    r"(^|_)(eos|eot|eod|bos|sos|pad|padding|unk|sep|cls|class|mask|blank|start|end|stop|special|placeholder|image"
    r"|per|max|min|num|next|first|last)_?token$"
    r"|(^|_)(sort|group|cache|primary|label|input|output|target|text|image|data|metric|monitor|state|dict|rng)_key$"
)

# Values.
_NO_VALUE = re.compile(r"|\*+|true|false|none|null|yes|no|[01]|\$\{?\w+\}?", re.IGNORECASE)
_VOCABULARY_ENTRY = re.compile(r"\d{1,5}|<.{1,30}>|\[.{1,30}\]")
_WORD = re.compile(r"[a-z]{0,20}+(?:[A-Z][a-z]{1,15}+){0,2}+[A-Z]{0,3}+\d{0,2}|[A-Z]{1,15}|\d{1,4}")
_LOGIN = re.compile(r"(?!\d++:\d++$)[\w.@+\\-]{1,128}+:(?!//).+")  # Not Docker's --user 1000:1000
_CODE = re.compile(r"[\s()\[\]{}<>]")
_RANDOM = re.compile(r"(?=.{0,40}\d)(?=.{0,40}[A-Za-z])[\w+/=-]{16,}+")

# Places in a text.
_NAME = r"[\w.-]{1,100}+"
_NAMED = re.compile(rf"""(?<![\w.-])({_NAME})(\\?["']?(?:[ ]?=[ ]?|[ ]?:[ ]{{0,3}}|,?[ ]{{1,3}}))""")
_VALUE = re.compile(r"""\\"([^"\\]{0,4096}+)\\"|"((?:[^"\\]|\\.){0,4096}+)"|'((?:[^'\\]|\\.){0,4096}+)'|(\S++)""")
_QUERY_VALUE = re.compile(r"""([^\s&#"']++)""")
_USER_INFO = re.compile(r"""(?<=://)([^/\s"]{1,512}|[\w.-]{1,128}+:(?!\d+/)[^@\s"]{1,256}+)@""")
_HEADERS = re.compile(
    r"""authorization\\?["']?[ ]?[:=][ ]?\\?["']?(?:(?:bearer|basic|token|api-?key)[ ]++)?+([^\s"'\\]++)"""
    r"""|cookie:[ ]?([^\n"']++)""",
    re.IGNORECASE,
)
_SHAPES = re.compile(
    r"(?<![\w-])((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[abeprs]-|wandb_v1_|pypi-|AIza|ya29\.)"
    r"[\w-]{20,}+|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{10,}+(?:\.[\w-]++){0,2})"
    r"|\b[Bb]earer[ ]++([\w.~+/=-]++)"
    r"|(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]++)"
    r"|PRIVATE KEY-----\s*+([^-]++)-----END"
)

_Joint = Literal["assigned", "colon", "space"]
"""How a value follows its name: after `=`, a flag or a key of JSON; after a bare colon; or as the next word."""

_remembered: set[str] = set()


def without_secrets(words: Sequence[str]) -> list[str]:
    """A command line with its secrets hidden. They are remembered."""
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        name, _, value = word.partition("=")
        # A setting of yacs or detectron2, such as WANDB.API_KEY, takes the next word as a flag does.
        joint: _Joint = "assigned" if re.search("^-|[._]", before) else "space"
        if re.fullmatch(_NAME, before) and not word.startswith("--") and _is_secret(before, word, joint):
            _remember(word)
            word = HIDDEN
        elif re.fullmatch(rf"[+~]{{0,2}}{_NAME}", name) and _is_secret(name, value):
            _remember(value)
            word = f"{name}={HIDDEN}"
        for start, end in _places(word):
            _remember(word[start:end])
        with suppress(ValueError):  # A command within a command, whose quotes are not those that its script sees.
            if re.search("['\"]", word) and len(inner := shlex.split(word)) > 1:
                without_secrets(inner)
        hidden.append(word)
    known = _known()
    return [_scrubbed(word, known) for word in hidden]


def scrubbed(text: str) -> str:
    """A text with its secrets hidden."""
    _learn(text)
    return _scrubbed(text, _known())


def scrubbed_values(value: object) -> Any:
    """A record as JSON's own types, with its secrets hidden. Those under a key such as `token` are remembered."""
    nest = msgspec.to_builtins(value, enc_hook=repr, str_keys=True)
    remember_secrets(nest)
    return _scrubbed_nest(nest, _known())


def has_nothing_to_hide(encoded: bytes) -> bool:
    """Whether `scrubbed_values` would surely leave some JSON as it is. Training waits for a log, and this is quick."""
    if b"\\" in encoded:
        return False
    texts = set(encoded.decode().split('"')[1::2])
    if any(map(_kind_of, texts)):
        return False
    others = list(filterfalse(_is_own_word, texts))
    if not others:
        return True
    joined = "\n".join(others)
    return not any(map(_places, others)) and not any(value in joined for value in _known())


def remember_secrets(nest: object, key: str = "") -> None:
    """Remember the secrets in a nest of dicts and lists, such as a function's keyword arguments."""
    if isinstance(nest, dict):
        for name, value in nest.items():
            remember_secrets(value, str(name))
    elif isinstance(nest, list | tuple) and not _holds_numbers(nest):
        for each in nest:
            remember_secrets(each, key)
    elif _is_secret_entry(key, nest):
        _remember(str(nest))
    elif isinstance(nest, str):
        _learn(nest)


def _scrubbed_nest(nest: object, known: list[str], key: str = "") -> object:
    if isinstance(nest, dict):
        return {_scrubbed_entry(name, known): _scrubbed_nest(value, known, name) for name, value in nest.items()}
    if isinstance(nest, list | tuple):
        return nest if _holds_numbers(nest) else [_scrubbed_nest(each, known, key) for each in nest]
    if _is_secret_entry(key, nest):
        return HIDDEN
    return _scrubbed_entry(nest, known) if isinstance(nest, str) else nest


def _scrubbed_entry(text: str, known: list[str]) -> str:
    """A record's key or string. One of our own words stays even if it is a password too, or the file would not open."""
    if _is_own_word(text):
        return text
    return _scrubbed(text, known).encode(errors="backslashreplace").decode()  # JSON cannot hold a non-UTF-8 argument.


def _holds_numbers(values: Sequence[object]) -> bool:
    return bool(values) and isinstance(values[0], int | float) and isinstance(values[-1], int | float)


def _is_secret_entry(key: str, value: object) -> bool:
    # A float under a name such as `pass` is a metric.
    is_long_number = isinstance(value, int) and value >= 10 ** (_SHORTEST_REMEMBERED - 1)
    return (isinstance(value, str) or is_long_number) and _is_secret(key, str(value))


def _scrubbed(text: str, known: list[str]) -> str:
    for value in known:
        text = text.replace(value, HIDDEN)
    parts, done = [], 0
    for start, end in sorted(_places(text)):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _known() -> list[str]:
    """What has been remembered, with the values of secret variables; the longest first."""
    for name in list(os.environ):
        if _kind_of(name) and _is_secret(name, value := os.environ.get(name, "")):
            _remember(value)
    return sorted(_remembered, key=len, reverse=True)


def _learn(text: str) -> None:
    """Remember the secrets in a message. Not those that read as words: it may be a usage line, or source code."""
    for start, end in _places(text):
        if len(_remembered) < _MOST_LEARNED and not _reads_as_words(value := text[start:end]):
            _remember(value)


def _remember(value: str) -> None:
    """Remember a value as a message may quote it: escaped, or only its secret part, such as a login's password."""
    parts = {value, unquote(value), value.partition(":")[2], re.split("[,;&]", value)[0]}
    parts |= {part for part in re.findall(r"[\w-]{16,}", value) if not _reads_as_words(part)}
    for part in parts:
        is_path = part.startswith("/") and os.path.exists(part)  # noqa: PTH110 (never raises for an odd name)
        if len(part) >= _SHORTEST_REMEMBERED and not is_path:
            _remembered.update({part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(part, "", errors="replace")})


@lru_cache(maxsize=4096)  # A log's stacks name the same files thousands of times, and training waits for the log.
def _places(text: str) -> tuple[tuple[int, int], ...]:
    """Where each secret in a text starts and ends. Two may overlap."""
    return tuple(_find_places(text))


def _find_places(text: str) -> Iterator[tuple[int, int]]:
    for found in _USER_INFO.finditer(text):
        if ":" in found[1] or not _reads_as_words(found[1]):
            yield found.span(1)
    for found in _HEADERS.finditer(text):
        yield found.span(found.lastindex or 0)
    for found in _SHAPES.finditer(text):
        if not _reads_as_words(found[found.lastindex or 0]):
            yield found.span(found.lastindex or 0)
    done = 0
    for named in _NAMED.finditer(text):
        if named.start() >= done and _kind_of(named[1]) and (place := _value_after(named)):
            yield place
            done = place[1]


def _value_after(named: re.Match[str]) -> tuple[int, int] | None:
    """The place of the value after a name, if it is a secret."""
    text, (name, link) = named.string, named.groups()
    in_query = text[named.start() - 1 : named.start()] in ("?", "&") and link == "="
    found = (_QUERY_VALUE if in_query else _VALUE).match(text, named.end(), named.end() + 10_000)
    if found is None or found[0].startswith("--"):
        return None
    start, value = found.start(found.lastindex or 0), found[found.lastindex or 0]
    is_quoted = start > found.start()
    if not is_quoted and not _VOCABULARY_ENTRY.fullmatch(value):
        value = value.rstrip("\\\"',;.)]}")
    joint: _Joint = "space"
    is_entry = is_quoted or link[0] in "\\\"'" or name.lower().startswith("x-")  # Of JSON, or of a request's headers
    if "=" in link or (is_entry if ":" in link else name.startswith("-")):
        joint = "assigned"
    elif ":" in link or re.search("[._]", name):
        joint = "colon"
    return (start, start + len(value)) if _is_secret(name, value, joint) else None


def _is_secret(name: str, value: str, joint: _Joint = "assigned") -> bool:
    """Whether `value` is a secret. The less sure its name and the way it follows that, the odder it must look."""
    kind = _kind_of(name)
    if kind is None or _NO_VALUE.fullmatch(value) or (kind == "token" and _VOCABULARY_ENTRY.fullmatch(value)):
        return False
    if joint == "assigned" and _LOGIN_NAME.search(_in_snake_case(name)) and _LOGIN.fullmatch(value):
        return True
    if kind == "user":
        return False
    if joint == "assigned" and _BARE_FLAG.fullmatch(name) and len(value) >= _SHORTEST_REMEMBERED:
        return not (re.search("[./]", value) and _reads_as_words(value))  # A metric's name, or a parameter's
    if joint == "space":
        return bool(_RANDOM.fullmatch(value)) and not _reads_as_words(value)
    if kind == "doubtful" or joint == "colon":
        return not (_reads_as_words(value) or _CODE.search(value))
    return True


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> Literal["secret", "token", "doubtful", "user"] | None:
    snake = _in_snake_case(name)
    if _INNOCENT_NAME.search(snake):
        return None
    if _SECRET_NAME.search(snake):
        return "token" if snake.endswith("token") else "secret"
    if _DOUBTFUL_NAME.search(snake):
        return "doubtful"
    return "user" if _LOGIN_NAME.search(snake) else None


def _in_snake_case(name: str) -> str:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[-100:])
    return "_".join(words).lower().removesuffix("_base")


def _reads_as_words(value: str) -> bool:
    """Whether a value is like `val/top1` or `layer1.0.weight`, as no generated key is."""
    return len(value) <= 100 and all(_WORD.fullmatch(part) for part in re.split("[_./ -]", value))


def masked(code: str) -> str:
    """Code without its strings and comments, either of which could hold a secret. Lines keep their numbers."""
    return _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else '"…"' + "\n" * found[0].count("\n"), code)
