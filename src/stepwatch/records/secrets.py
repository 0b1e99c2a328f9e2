"""Keeping secrets out of what is stored: run folders get shared."""

import os
import re

import msgspec

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(?!.*(eos|bos|pad|unk|sep|cls|mask|per)[-_]token)(.*[-_.])?"
    r"(token|secret|\w*password|passwd|pass|credentials?|(api|access|secret|private|wandb|openai)[-_]?key)(_\d+|_base)?",
    re.IGNORECASE,
)
_NAMED_VALUE = re.compile(r"(?<!\S)([\w.-]+)=\S+")
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s:]*:[^/@\s]+(?=@)")
_SHORTEST_SECRET = 6  # A shorter value would be found in innocent words.


def without_secrets(words: list[str]) -> list[str]:
    """Hides what follows a name such as --api-key, the values of variables with such names, and URLs' passwords."""
    known = _secrets()
    cleaned = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if before.startswith("-") and _is_secret(before) and not word.startswith("--"):
            word = HIDDEN
        elif equals and _is_secret(name):
            word = f"{name}={HIDDEN}"
        for value in known:
            word = word.replace(value, HIDDEN)
        cleaned.append(_URL_PASSWORD.sub(HIDDEN, word))
    return cleaned


def scrubbed(text: str, secrets: list[str] | None = None) -> str:
    """Without the value of any secret variable. A message, an argument or a script's output may quote one."""
    for value in _secrets() if secrets is None else secrets:
        text = text.replace(value, HIDDEN)
    return _NAMED_VALUE.sub(lambda found: f"{found[1]}={HIDDEN}" if _is_secret(found[1]) else found[0], text)


def encoded(value: object) -> bytes:
    """As JSON, with every string scrubbed."""
    return msgspec.json.encode(
        _scrubbed_nest(msgspec.json.decode(msgspec.json.encode(value, enc_hook=repr)), _secrets())
    )


def _scrubbed_nest(nest: object, secrets: list[str], key: str = "") -> object:
    if isinstance(nest, dict):
        return {key: _scrubbed_nest(value, secrets, key) for key, value in nest.items()}
    if isinstance(nest, list):
        return nest if nest and isinstance(nest[0], float) else [_scrubbed_nest(each, secrets) for each in nest]
    return nest if not isinstance(nest, str) else HIDDEN if _is_secret(key) else scrubbed(nest, secrets)


def _secrets() -> list[str]:
    return [
        os.environ.get(name, "")
        for name in list(os.environ)
        if _is_secret(name) and len(os.environ.get(name, "")) >= _SHORTEST_SECRET
    ]


def _is_secret(name: str) -> bool:
    return "=" not in name and _SECRET_NAME.fullmatch(name) is not None
