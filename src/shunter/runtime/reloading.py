"""Following the rules file, as a worker and `serve` both do."""

from __future__ import annotations

import os

from shunter.config.load import read_file
from shunter.config.model import Config
from shunter.errors import ConfigError


class FileWatch:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self._reported = self._latest = self._stamp()

    @classmethod
    def since_reading(cls, config: Config) -> FileWatch:
        """A change between the reading of the file and now is reported too."""
        watch = cls(config.path)
        if is_out_of_date(config):
            watch._reported = (0, 0, 0)
        return watch

    def has_changed(self) -> bool:
        """True once for each change, when two looks agree: half of a file that is being written can be valid."""
        earlier, self._latest = self._latest, self._stamp()
        if self._latest != earlier or self._latest == self._reported:
            return False
        self._reported = self._latest
        return True

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._path or "")
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino


def is_out_of_date(config: Config) -> bool:
    """Whether the rules file has changed since it was read."""
    try:
        return config.path is not None and read_file(config.path) != config.text
    except ConfigError:
        return True


def check_same_brokers(new: Config, running: Config) -> None:
    if (new.broker, new.brokers, new.store) != (running.broker, running.brokers, running.store):
        raise ConfigError('A change of "broker", "brokers" or "store" needs a restart.')
    for name, channel in new.channels.items():
        if channel.broker != running.channels.get(name, channel).broker:
            raise ConfigError(
                f'A change of the "broker" of "{name}" would leave its messages behind, so it needs a restart. '
                "Let the channel drain first."
            )
