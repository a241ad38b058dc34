"""From a rules file, or the same keys in Python, to a checked `Config`."""

from __future__ import annotations

import os

from msgspec.structs import replace

from shunter.config.build import with_from
from shunter.config.check import check
from shunter.config.keys import ANCHOR_PREFIX, CONFIG
from shunter.config.kinds import entries
from shunter.config.model import Config
from shunter.config.nodes import Node, from_python, without_secrets
from shunter.config.urls import BROKER_URL, anchored
from shunter.errors import ConfigError

MAX_FILE_SIZE = 16 * 1024 * 1024

# By absolute path, what to read in place of a file. A worker that replaces a dead one starts from its rules.
substitutes: dict[str, str] = {}


def read_file(name: str) -> str:
    from shunter.config.yamltree import decoded

    try:
        with open(name, "rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the rules file: {error.strerror}.", without_secrets(name)) from None
    if len(data) > MAX_FILE_SIZE:
        raise ConfigError("the rules file is larger than 16 MiB.", name)
    return decoded(data, name)


def load(path: str | os.PathLike[str], *, broker: str | None = None) -> Config:
    """Read a rules file. `broker` takes the place of the file's own."""
    from shunter.config.yamltree import parse

    name = os.fspath(path)
    absolute = os.path.abspath(name)
    text = substitutes.get(absolute) or read_file(name)
    root = parse(text, name)
    root.value = {
        key: item for key, item in entries(root, "the file").items() if not key.startswith(ANCHOR_PREFIX)
    }
    config = replace(_read(root, os.path.dirname(absolute)), path=absolute, text=text)
    if broker is not None:
        config = replace(
            config, broker=anchored(BROKER_URL.read(Node(broker, ""), "the broker"), os.getcwd())
        )
    return config


def from_keys(**keys: object) -> Config:
    """The file's top-level keys, in Python. A relative SQLite path starts at the working directory."""
    root = from_python(keys, "")
    if "routers" in root.value:
        for router in entries(root.value["routers"], '"routers"').values():
            with_from(router)
    return _read(root, os.getcwd())


def _read(root: Node, folder: str) -> Config:
    config: Config = CONFIG.read(root, "")
    check(config, root)
    return replace(
        config,
        broker=anchored(config.broker, folder),
        brokers={name: anchored(address, folder) for name, address in config.brokers.items()},
        store=config.store and anchored(config.store, folder),
    )
