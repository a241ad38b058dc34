"""The rules file of each process, as deploys and reloads change it."""

import json
from itertools import count
from typing import NamedTuple

from tests.faults import traffic
from tests.faults.plan import ROLES, WORKERS

_CHANNELS = ("inbox", "ordered-inbox", "events", "plain", "pay", "receipts", "ordered", "news")
_CHANNELS += ("async", "batch", "process")
_OTHER_CHANNELS = ("other-inbox", "other-events", "other-subscriber")
SUBSCRIBERS = {"worker": "batch", "neighbour": "other-subscriber"}  # Both apps call their router "events".


class Version(NamedTuple):
    release: int = 0  # Each release has handlers for, routes and admits new message types.
    edit: int = 0  # Each edit changes a retry setting and a shared one.


class RulesFiles:
    def __init__(self, plan, site, folder):
        self.versions = dict.fromkeys(ROLES, Version())
        self._plan, self._site, self._folder = plan, site, folder
        self._edits = count(1)

    def edit(self, role):
        self.versions[role] = self.versions[role]._replace(edit=next(self._edits))

    def write(self, role, spoil=None):
        """Replace the role's file in one step. `spoil` may change the keys first."""
        keys = self._keys(role)
        if spoil:
            spoil(keys)
        draft = self._folder / f"{role}.draft"
        draft.write_text(json.dumps(keys, indent=1))
        draft.replace(self._folder / f"{role}.yaml")

    def _keys(self, role):
        urls = self._site.urls(role)
        first, second = self._first_app(*self.versions[role]), self._second_app()
        if role == "neighbour":
            own = second
        elif role in WORKERS:
            own = first
        else:  # Senders and the redrive serve both apps.
            own = {"channels": second["channels"] | first["channels"]}
        return {
            "broker": urls.pop("home"),
            **({"store": urls.pop("store")} if "store" in urls else {}),
            "brokers": {**urls, "spare": "sqlite:///spare.db"},
            **own,
        }

    def _first_app(self, release, edit):
        def types_of(kinds):
            return [type for kind in kinds for type in traffic.types(kind, release)]

        channels = {name: self._channel(name) for name in _CHANNELS}
        channels["plain"] |= {"backoff": f"{50 + edit % 2}ms", "max_size": 100_000 + edit}
        kinds = (*traffic.DESTINATIONS, *traffic.UNROUTABLE)
        channels["inbox"]["types"] = types_of(kind for kind in kinds if traffic.entrance(kind) == "inbox")
        channels["news"]["types"] = types_of(["news"])
        channels["ordered"]["types"] = types_of(["ordered", "relayed"])
        by_kind = [
            {"name": "plain", "when": 'body.kind == "plain"', "to": "plain"},
            {"name": "pay", "when": 'type == "pay"', "to": "pay"},
            {"name": "both", "when": 'headers.kind == "both"', "to": ["pay", "plain"]},
            {"name": "one", "when": 'matches(body.kind, "^ambi")', "to": "plain"},
            {"name": "other", "when": 'matches(body.kind, "guous$")', "to": "pay"},
            {"when": f"type in {types_of(['news'])}", "to": "news"},
            {"when": 'type == "async"', "to": "async"},
            {"when": 'type == "process"', "to": "process"},
            {"when": 'type == "event"', "to": "events"},
        ]
        example = {"body": {"kind": "plain"}, "to": "plain"}
        in_order = [{"when": f"type in {types_of(['ordered'])}", "to": "ordered"}]
        routers = {
            "by-kind": {"from": "inbox", "rules": by_kind, "examples": [example]},
            "in-order": {"from": "ordered-inbox", "rules": in_order},
            "events": self._topic("events", SUBSCRIBERS["worker"]),
        }
        return {"channels": channels, "routers": routers}

    def _second_app(self):
        """It routes into the first app's FIFO channel, and states nothing of it but where it is."""
        channels = {name: self._channel(name) for name in _OTHER_CHANNELS}
        channels["ordered"] = self._place("ordered")
        routers = {
            "relay": {"from": "other-inbox", "rules": [{"to": "ordered"}]},
            "events": self._topic("other-events", SUBSCRIBERS["neighbour"]),
        }
        return {"channels": channels, "routers": routers}

    def _channel(self, name):
        keys = {"lease": self._plan.lease, "backoff": "50ms", "max_backoff": "1s", **self._place(name)}
        if name in ("ordered-inbox", "ordered", "other-inbox"):
            keys |= {"fifo": True, "on_exhausted": "block" if self._plan.is_in_database(name) else "dead"}
        return keys

    def _place(self, name):
        return {"broker": "far"} if self._plan.is_far(name) else {}

    def _topic(self, source, subscriber):
        """Subscriptions need a store, so without one the file has the rule."""
        rules = {"dynamic": True} if self._plan.has_store else {"rules": [{"to": subscriber}]}
        return {"from": source, "match": "all", **rules}


# Each of these spoils a file so that a reload must refuse it, and so that the audit would see it take effect.


def drop_a_channel(keys):
    del keys["channels"]["plain"]


def contradict_the_example(keys):
    keys["routers"]["by-kind"]["rules"][0]["to"] = "async"


def move_a_channel(keys):
    keys["channels"]["plain"]["broker"] = "spare"
