"""The one mask for passwords in text that people will read. In doubt it hides too much.

A password may hold any character, as people paste them into URLs without encoding them.
"""

from __future__ import annotations

import re

_MASK = "***"
_PLACEHOLDER = "PASSWORD"  # Our own errors show how to write a URL.
_NEXT_URL = re.compile(r"\s\S{0,100}?://")
_URL_USER = re.compile(r"://[^\s/:\[]{0,500}:")
_BARE_USER = re.compile(r"\w:(?!//)(?=\S)")
_PORT = re.compile(r"\d{1,5}(?:[/?#,;:.\"')\]>]|$)")
_HOST = re.compile(r"@(?=[\w\[%/])")
_WORD = re.compile(r"\S*")
_SETTING = re.compile(
    r"""(?ix)
    ( (?:pass(?:word|wd|phrase) | secret | token | (?:api|access|account)[_-]?key | \b(?:pwd|pass|sig|signature))
      (?:\ ?=(?!=)\ ? | %3D | ["']\ ?:\ ?)
    | password:\ )
    (?: ' (?:\\.|[^'\\\n])* ' (?!\w) | " (?:\\.|[^"\\\n])* " (?!\w) | \S*\ [^\n;=]{0,100}(?=;) | \S+ )"""
)


def without_passwords(text: str) -> str:
    text = _SETTING.sub(_mask_setting, text)
    return "\n".join(map(_without_credentials, text.split("\n"))) if "@" in text or "://" in text else text


def _mask_setting(found: re.Match[str]) -> str:
    """An `@` stays, since what looks like a setting may be the end of a password in a URL."""
    return found[1] + (f"{_MASK}@{_MASK}" if "@" in found[0] else _MASK)


def _without_credentials(line: str) -> str:
    starts = [0, *(found.start() for found in _NEXT_URL.finditer(line))]
    parts = (line[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))
    return re.sub(r"\S+", _mask_word, "".join(map(_mask_url, parts)))


def _mask_url(text: str) -> str:
    """The text has at most one word with URLs in it. Its password may reach into the words that follow."""
    if not (user := _URL_USER.search(text)):
        return text
    head, rest = text[: user.end()], text[user.end() :]
    word = _WORD.findall(rest)[0]
    if rest.startswith(f"{_PLACEHOLDER}@") or ("@" not in word and _PORT.match(rest)):
        return text
    end = max([word.rfind("@"), *(found.start() for found in _HOST.finditer(rest))])
    if end >= 0:
        return head + _MASK + rest[end:]
    # With no host after it, it is a port, or the text was cut short in the password.
    return text if _PORT.match(word) or not word else head + _MASK + rest[len(word) :]


def _mask_word(found: re.Match[str]) -> str:
    """`user:password@host`, with no scheme before it."""
    word = found[0]
    end = word.rfind("@")
    user = _BARE_USER.search(word, 0, max(end, 0))
    if not user or word[user.end() :].startswith(f"{_PLACEHOLDER}@"):
        return word
    return word[: user.end()] + _MASK + word[end:]
