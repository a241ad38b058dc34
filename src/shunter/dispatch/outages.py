"""Tell a dependency that is down from a message that is bad, by the exception alone."""

from __future__ import annotations

import errno
import re
import socket
from collections.abc import Iterator

from shunter.errors import BrokerError

_NO_WAY_THERE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# Clients such as httpx, requests, redis and botocore have classes of their own, which only their names connect.
_CLASS_NAME = re.compile(r"Time[dD]?[oO]ut|Connect(ion|or)?(Error|Failure|Refused|Reset|Lost|DoesNotExist)")
_POSTGRES_AWAY = ("08", "57P01", "57P02", "57P03", "53100", "53300")
_MYSQL_AWAY = (2002, 2003, 2005, 2006, 2013)
_SQLITE_FULL = "database or disk is full"
_LONGEST_CHAIN = 50


def is_outage(error: BaseException) -> bool:
    """Whether the exception's chain holds a failure to connect or a timeout."""
    return any(map(_is_away, _chain_of(error)))


def _chain_of(error: BaseException) -> Iterator[BaseException]:
    """The exception, with all that caused it, that it wraps or that it groups. `from None` ends the chain."""
    found = [error]
    for each in found:
        yield each
        context = None if each.__suppress_context__ else each.__context__
        members = each.args[1] if hasattr(type(each), "exceptions") and len(each.args) == 2 else each.args
        for other in (each.__cause__, context, *(members if isinstance(members, (list, tuple)) else ())):
            is_new = isinstance(other, BaseException) and all(other is not known for known in found)
            if is_new and len(found) < _LONGEST_CHAIN:
                found.append(other)  # type: ignore[arg-type]


def _is_away(error: BaseException) -> bool:
    if isinstance(error, (ConnectionError, socket.gaierror, BrokerError)):
        return True
    if isinstance(error, OSError) and error.errno in _NO_WAY_THERE:
        return True
    classes = type(error).__mro__
    if any(_CLASS_NAME.search(each.__name__) for each in classes):
        return True
    return any(each.__name__ == "OperationalError" for each in classes) and _is_database_away(error)


def _is_database_away(error: BaseException) -> bool:
    """Database drivers use one class for a lost or full server and for much else. The code tells which."""
    for name in ("sqlstate", "pgcode"):
        if hasattr(error, name):
            code = getattr(error, name)
            return code is None or str(code).startswith(_POSTGRES_AWAY)
    return error.args[:1] == (_SQLITE_FULL,) or any(error.args[:1] == (code,) for code in _MYSQL_AWAY)
