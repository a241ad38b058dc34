"""Hashes that tell one version of a channel's handlers from another."""

from __future__ import annotations

import inspect
import os
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from shunter.dispatch.binding import shape_of
from shunter.dispatch.handler import Handler

_INSTALLED = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
_LIBRARIES = (*_INSTALLED, sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep)


def declared_version(handlers: Sequence[Handler]) -> str:
    """It changes with what the handlers say that they take, and is equal in all workers of one release."""
    identity = sorted((each.name, each.when or "", shape_of(each.parameters()[0])) for each in handlers)
    rules = ""
    if handlers[0].routes:
        with suppress(OSError, TypeError):  # Not every callable has a source.
            rules = inspect.getsource(handlers[0].function)
    return _hash((identity, rules))


def code_version(handlers: Sequence[Handler], declared: str) -> str:
    """It changes with `declared` and with the rest of the program, where a validator or a table may be.

    Two workers of one release may differ in it, which only makes a refused message visit both.
    """
    packages = frozenset(str(getattr(each.function, "__module__", "")).partition(".")[0] for each in handlers)
    return _hash((declared, _program(packages)))


@cache  # A deploy may replace the files under a process that goes on running the old ones.
def _program(packages: frozenset[str]) -> str:
    """The program's own modules, the `packages` even if they are installed, and the releases of all others."""
    sources = set()
    for name, module in list(sys.modules.items()):
        file = inspect.getattr_static(module, "__file__", None)  # A lazy module must not be set off.
        if isinstance(file, str) and (name.partition(".")[0] in packages or not file.startswith(_LIBRARIES)):
            sources.add(_source(file))
    releases = {each.name for folder in _INSTALLED for each in Path(folder).glob("*.dist-info")}
    return _hash((sorted(sources), sorted(releases)))


@cache
def _source(file: str) -> str:
    with suppress(OSError):
        return sha256(Path(file).read_bytes()).hexdigest()
    return ""


def _hash(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:8]
