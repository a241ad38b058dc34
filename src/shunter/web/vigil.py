"""What `serve` does beside answering: it makes the first token, follows the rules file, and sends alerts."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from shunter.app import App
from shunter.assembly import check_rules
from shunter.errors import BrokerError, ShunterError
from shunter.operations.alerts import Alarm
from shunter.runtime.reloading import FileWatch, check_same_brokers
from shunter.web.tokens import Tokens

log = logging.getLogger("shunter")

_ROUND_SECONDS = 2.0


class Vigil:
    """`announce` gets the first token, or None if there are tokens already or the store cannot say."""

    def __init__(self, app: App, tokens: Tokens, announce: Callable[[str | None], None]) -> None:
        self._app = app
        self._tokens = tokens
        self._announce = announce
        self._file = FileWatch.since_reading(app.config)
        self._ended = threading.Event()

    def __enter__(self) -> None:
        check_rules(self._app.config, examples=False)  # The console shows them, and is needed to mend.
        try:
            self._announce(self._tokens.create_first())
        except BrokerError:
            self._announce(None)
            self._start(self._make_first_token)
        self._start(self._follow_rules)
        self._start(Alarm(self._app.brokers).keep_watch)

    def __exit__(self, *exception: object) -> None:
        self._ended.set()

    def _start(self, chore: Callable[[], object]) -> None:
        threading.Thread(target=self._repeat, args=(chore,), name="shunter-vigil", daemon=True).start()

    def _repeat(self, chore: Callable[[], object]) -> None:
        """Until it returns True. The same failure is logged once."""
        failure = None
        while not self._ended.wait(_ROUND_SECONDS):
            try:
                if chore() is True:
                    return
                failure = None
            except Exception as error:
                if failure != (failure := str(error)):
                    log.error("%s", error, exc_info=not isinstance(error, ShunterError))

    def _make_first_token(self) -> bool:
        if secret := self._tokens.create_first():
            self._announce(secret)
        return True

    def _follow_rules(self) -> None:
        if not self._file.has_changed():
            return
        old = self._app.config
        try:
            new = self._app.reread()
            check_same_brokers(new, old)
            check_rules(new)
        except ShunterError as error:
            log.error("THE RULES WERE NOT RELOADED, and the console keeps the old ones. %s", error)
            return
        self._app.brokers.adopt(new)
        log.info("the rules were reloaded")
