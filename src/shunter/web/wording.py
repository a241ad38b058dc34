"""Numbers, times and users' bytes, as the console shows them."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime, timezone

import msgspec

from shunter.durations import spoken
from shunter.errors import Reason
from shunter.passwords import without_passwords

# For each reason, its name and meaning for somebody who has never read the manual.
REASONS: dict[Reason, tuple[str, str]] = {
    "no-route": ("No rule fits", "No rule says where this belongs. Assign it, or correct it."),
    "ambiguous": ("Several rules fit", "The rules disagree on where this belongs. Assign it to one channel."),
    "invalid": ("Unreadable", "Its content is not what the reader expects. Correct it."),
    "no-receiver": ("No receiver", "No handler or channel takes this. Redrive it once there is one."),
    "failed": ("Handler failed", "Every attempt ended in an error. Redrive it once the cause is mended."),
    "rejected": ("Rejected", "The handler refused it on purpose. Correct it, or discard it."),
    "crashed": ("Crashed its worker", "The worker died each time it ran this. Look before you redrive it."),
    "expired": ("Expired", "Its time ran out before it was handled."),
    "too-large": ("Too large", "It is larger than the channel allows."),
    "overflow": ("Channel was full", "There was no room for it. Redrive it once there is."),
    "loop": ("Went in circles", "The routers kept passing it on. Mend the rules, or assign it."),
}

# Control characters but for tab and line ends, and the marks that reverse the direction of text.
_HIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FOLDER = re.compile(r"^(/|[A-Z]:\\)[^:\"]*[/\\](?=[^/\\:]+:\d+)")
_INDENTING_BUDGET = 50_000_000


def visible(text: str) -> str:
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)


def masked(text: str) -> str:
    """An error's text, without the passwords of any connection strings that it repeats."""
    return visible(without_passwords(text))


def finding(text: str) -> str:
    """It may begin with a place in the rules file, whose folder helps no reader."""
    return masked(_FOLDER.sub("", text))


def body_text(body: bytes) -> str:
    """JSON is indented, with each number and string spelt as it was sent."""
    # Indenting costs length times depth, and there are no more levels than brackets.
    if len(body) * min(body.count(b"{") + body.count(b"["), 1000) < _INDENTING_BUDGET:
        with suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            body = msgspec.json.format(body)
    return visible(body.decode(errors="backslashreplace"))


def is_editable(body: bytes) -> bool:
    """Whether the text that is shown stands for exactly these bytes."""
    try:
        return not _HIDDEN.search(body.decode())
    except UnicodeDecodeError:
        return False


def excerpt(body: bytes) -> str:
    return visible(body[:240].decode(errors="replace"))


def number(value: int) -> str:
    return f"{value:,}"


def rate(per_second: float | None) -> str:
    if per_second is None:
        return "\N{EN DASH}"
    return f"{per_second:.1f}/s" if 0 < per_second < 10 else f"{per_second:,.0f}/s"


def age(seconds: float | None) -> str:
    return "\N{EN DASH}" if seconds is None else spoken(max(0, int(seconds)))


def utc(at: float) -> str:
    try:
        return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="seconds")
    except (OverflowError, ValueError, OSError):  # Another program's timestamp may be anything.
        return ""
