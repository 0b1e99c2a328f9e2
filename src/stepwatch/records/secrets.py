"""Keeping secrets out of a stored command line: run folders get shared."""

import os
import re

HIDDEN = "***"
_SECRET_NAME = re.compile(r"(.*[-_.])?(token|secret|password|passwd|credentials?|(api|access|secret)[-_]?key)", re.I)
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s:]*:[^/@\s]+(?=@)")
_SHORTEST_SECRET = 6  # A shorter value would be found in innocent words.


def without_secrets(words: list[str]) -> list[str]:
    """Hides what follows a name such as --api-key, the values of variables with such names, and URLs' passwords."""
    known = [value for name, value in os.environ.items() if _is_secret(name) and len(value) >= _SHORTEST_SECRET]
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


def _is_secret(name: str) -> bool:
    return "=" not in name and _SECRET_NAME.fullmatch(name) is not None
