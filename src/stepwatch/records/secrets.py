"""Keeping secrets out of what is stored: run folders get shared."""

import os
import re

import msgspec

HIDDEN = "***"
_SECRET_NAME = re.compile(r"(.*[-_.])?(token|secret|password|passwd|credentials?|(api|access|secret)[-_]?key)", re.I)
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


def scrubbed(text: str) -> str:
    """Without the value of any secret variable. A message, an argument or a script's output may quote one."""
    for value in _secrets():
        text = text.replace(value, HIDDEN)
    return text


def encoded(value: object) -> bytes:
    """As JSON, with every string scrubbed."""
    data = msgspec.json.encode(value, enc_hook=repr)
    if not any(msgspec.json.encode(secret)[1:-1] in data for secret in _secrets()):
        return data
    return msgspec.json.encode(_scrubbed_nest(msgspec.json.decode(data)))


def _scrubbed_nest(nest: object) -> object:
    if isinstance(nest, dict):
        return {key: _scrubbed_nest(value) for key, value in nest.items()}
    return (
        list(map(_scrubbed_nest, nest)) if isinstance(nest, list) else scrubbed(nest) if isinstance(nest, str) else nest
    )


def _secrets() -> list[str]:
    values = [value for name, value in os.environ.items() if _is_secret(name) and len(value) >= _SHORTEST_SECRET]
    return [value for value in values if value.isprintable()]


def _is_secret(name: str) -> bool:
    return "=" not in name and _SECRET_NAME.fullmatch(name) is not None
