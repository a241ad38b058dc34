"""Settings before they are checked: a tree that remembers where each value was written."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from shunter.errors import ConfigError
from shunter.passwords import without_passwords
from shunter.text import escaped

MAX_DEPTH = 50
_WEBHOOK = re.compile(r"(?<=https:)//\S+")


def without_secrets(text: str) -> str:
    """The text less its passwords. In a rules file an https address is a webhook's, and so a secret too."""
    return _WEBHOOK.sub("***", without_passwords(text))


class Node(Struct, gc=False):
    """From YAML, `value` is text, None if left empty, or a list or dict of nodes. Python gives any scalar."""

    value: Any
    where: str
    style: str | None = None  # YAML's: "" if bare, else the quote or block sign. None from Python.
    typed: str | None = None  # The text before `${VAR}` was filled in, which may have brought in a secret.
    comment: str = ""  # What YAML took for a comment after a bare value.

    @property
    def is_null(self) -> bool:
        return self.value is None or (self.style == "" and self.value in ("~", "null", "Null", "NULL"))

    @property
    def shown(self) -> str:
        if isinstance(self.value, list | dict):
            return "a list" if isinstance(self.value, list) else "a mapping"
        return "nothing" if self.value is None else quoted(self.typed or self.value)

    def error(self, problem: str) -> ConfigError:
        return ConfigError(problem, self.where)

    def find(self, *path: str | int) -> Node:
        """The node at `path`, or the last one on the way there."""
        try:
            return self.value[path[0]].find(*path[1:])  # type: ignore[no-any-return]
        except (LookupError, TypeError, AttributeError):
            return self


def quoted(value: object) -> str:
    """A user's value, fit to stand in an error."""
    text = escaped(without_secrets(str(value))[:1000])
    return f'"{text[:80]}..."' if len(text) > 80 else f'"{text}"'


def from_python(value: object, where: str, depth: int = 0) -> Node:
    if depth > MAX_DEPTH:
        raise ConfigError(f"the settings are nested more than {MAX_DEPTH} deep.", where)
    if isinstance(value, Mapping):
        return Node({str(key): from_python(item, where, depth + 1) for key, item in value.items()}, where)
    if isinstance(value, list | tuple):
        return Node([from_python(item, where, depth + 1) for item in value], where)
    return Node(value, where)
