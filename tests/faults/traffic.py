"""The messages of a round, how each is sent, and where each has to end.

An id spells out what its message is, as in `4711.12.pay.flaky`: sender, number, kind and trait.
"""

import json
import zlib
from itertools import chain, count

from shunter import Message

IN_EVERY_BODY = b"Kundennummer"
DESTINATIONS = {
    "pay": ["pay"],
    "both": ["pay", "plain"],
    "ordered": ["ordered"],
    "relayed": ["ordered"],
    "news": ["news"],
    "async": ["async"],
    "event": ["batch"],
    "process": ["process"],
    "other-event": ["other-subscriber"],
    "plain": ["plain"],
}
UNROUTABLE = ("no-route", "ambiguous")  # Kinds that are named after the reason of their death.
VERSIONED = ("news", "ordered")  # Kinds to which each release adds a type.
_ENTRANCES = {"ordered": "ordered-inbox", "relayed": "other-inbox", "other-event": "other-events"}
_RARE_KINDS = [kind for kind in (*DESTINATIONS, *UNROUTABLE) if kind != "plain"]

DELAY = TTL = 1.0
# Traits that are arguments of the send. Only plain messages have them.
TIMED = {
    "delayed": {"delay": DELAY},
    "fleeting": {"ttl": 0.001},
    "hurried": {"ttl": TTL},  # Its handler fails once, and then puts it off until the ttl has passed.
    "lasting": {"ttl": "1d"},
}
MAY_EXPIRE = ("fleeting", "hurried")
WITHIN = ("committed", "undone")  # Traits of messages that are sent in the sender's own transaction.
_TRAITS = ("flaky", "rejected", "twin", "alike")


def messages(plan, sender, release, chance):
    """Yield for ever, beginning with one of each kind and trait, so that even a short round has them all.

    A twin is sent twice under one id. Those that are alike differ in nothing but their ids.
    """
    traits = [*_TRAITS, *(WITHIN if plan.is_in_database("inbox") else ())]

    def draw():
        kind = _mostly("plain", _RARE_KINDS, plan.rare, chance)
        return kind, _mostly("ordinary", [*traits, *(TIMED if kind == "plain" else ())], plan.rare, chance)

    opening = [(kind, "ordinary") for kind in (*VERSIONED * 2, *_RARE_KINDS)]
    opening += [("plain", trait) for trait in (*traits, *TIMED)]
    for number, (kind, trait) in zip(count(), chain(opening, iter(draw, None))):
        yield from [_message(sender, number, kind, trait, release)] * (2 if trait == "twin" else 1)


def in_a_burst(number, trait):
    """A burst is for the async handler, which runs many at once. Only there is a message ever "poison"."""
    return _message("0", number, "async", trait, release=0)


def _message(sender, number, kind, trait, release):
    mark = 0 if trait == "alike" else number
    # Odd spacing and numbers, which would not survive being parsed and written again.
    text = f'{{"kind":  "{kind}", "{IN_EVERY_BODY.decode()}": {mark}.50, "ort": "Köln {"x" * (mark % 300)}"}}'
    return Message(
        f"{sender}.{number}.{kind}.{trait}",
        text.encode(),
        types(kind, release)[-1],
        {"kind": kind, "x-marke": f"ä {mark}"},
        f"{sender}/{kind}/{mark % 4}",
    )


def _mostly(usual, others, share, chance):
    draw = int(chance.random() / share)
    return others[draw] if draw < len(others) else usual


def types(kind, release):
    """Return the types of this kind that a release knows, the newest last."""
    return [f"{kind}-{number}" for number in range(release + 1)] if kind in VERSIONED else [kind]


def kind_of(id):
    return id.split(".")[2]


def trait_of(id):
    return id.split(".")[3]


def entrance(kind):
    return _ENTRANCES.get(kind, "inbox")


def way_in(message):
    """Return its channel, and its trait if that changes the send. Those that agree can be sent in one call."""
    trait = trait_of(message.id)
    return entrance(kind_of(message.id)), trait if trait in (*TIMED, *WITHIN) else None


def ends(plan, kind):
    """The channels whose handlers must finish it, or the reason for which it must be dead."""
    channels = DESTINATIONS.get(kind, [kind])
    return [*channels, "receipts"] if "pay" in channels and plan.is_transactional("pay") else channels


def fingerprint(message):
    labels = json.dumps([message.id, message.type, message.group, sorted(message.headers.items())])
    return zlib.crc32(message.body + labels.encode())
