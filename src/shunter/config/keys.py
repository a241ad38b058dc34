"""What can be said in the rules file. Loading, the Python twins and the JSON Schema all come from here."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from shunter.config.alert_keys import ALERTS
from shunter.config.kinds import (
    FLAG,
    NAME,
    SIZE,
    TEXT,
    Key,
    Kind,
    Schema,
    choice,
    count,
    duration,
    record,
    several,
    table,
)
from shunter.config.model import UNSTATED, Channel, Config
from shunter.config.nodes import Node
from shunter.config.router_keys import ROUTER
from shunter.config.urls import BROKER_URL, DATABASE_URL

ANCHOR_PREFIX = "x-"  # Top-level keys that start so only hold YAML anchors.


def _make_channel(given: dict[str, Any], node: Node) -> Channel:
    explicit = sorted(key for key, value in given.items() if value == getattr(UNSTATED, key))
    channel = Channel("", **given, explicit_defaults=tuple(explicit))
    if "on_exhausted" in given and not channel.fifo:
        raise node.find("on_exhausted").error(
            '"on_exhausted" is for FIFO channels. Add "fifo: true", or remove it.'
        )
    if channel.backoff <= channel.max_backoff:
        return channel
    if "max_backoff" not in given:
        return replace(channel, max_backoff=channel.backoff)
    if "backoff" not in given:
        return replace(channel, backoff=channel.max_backoff)
    raise node.find("backoff").error(
        '"backoff" is longer than "max_backoff". Shorten it, or raise the other.'
    )


CHANNEL = record(
    {
        "fifo": Key(FLAG, "Handle each group's messages one at a time, in order."),
        "max_attempts": Key(
            count(unlimited=True), "Tries before a message is dead. Default: 5, with outages not counted."
        ),
        "backoff": Key(duration(zero=True), "The first delay before a retry. It doubles. Default: 10s."),
        "max_backoff": Key(duration(zero=True), "The longest delay before a retry. Default: 15m."),
        "on_exhausted": Key(
            choice("block", "dead"), "Whether a dead letter holds its group. Default: block."
        ),
        "lease": Key(duration(), "How long a silent worker keeps a message. Default: 30s."),
        "ttl": Key(duration(), "How long a message may wait before it is dead as expired."),
        "max_length": Key(count(), "The most messages that may wait."),
        "max_size": Key(SIZE, "The largest body. Default: 1 MiB."),
        "types": Key(several(TEXT), "The only message types that the channel takes."),
        "brake": Key(count(), "Stop taking messages after this many fail in a row, and probe."),
        "broker": Key(NAME, 'A name under "brokers".'),
        "queue": Key(TEXT, "An existing queue's own name, on RabbitMQ or SQS."),
        "dead_letters": Key(TEXT, "The dead-letter queue on RabbitMQ or SQS. Default: CHANNEL-dead."),
        "collect": Key(
            FLAG, "Move dead letters into the store even from a queue that Shunter did not create."
        ),
    },
    _make_channel,
)

_CHANNEL_TABLE = table(CHANNEL, "channel")


def _read_channels(node: Node, what: str) -> Any:
    if isinstance(node.value, list) and all(isinstance(item.value, str) for item in node.value):
        node = Node({item.value: Node(None, item.where) for item in node.value}, node.where)
    return _CHANNEL_TABLE.read(node, what)


def _make_config(given: dict[str, Any], node: Node) -> Config:
    for section in ("channels", "routers"):
        given[section] = {name: replace(item, name=name) for name, item in given.get(section, {}).items()}
    return Config(**given)


CONFIG = record(
    {
        "broker": Key(BROKER_URL, "Where the channels live. Default: sqlite:///shunter.db."),
        "brokers": Key(table(BROKER_URL, "broker"), "More brokers, by name."),
        "store": Key(DATABASE_URL, "A database for what RabbitMQ and SQS cannot keep or search."),
        "channels": Key(
            Kind(_read_channels, {"anyOf": [_CHANNEL_TABLE.schema, {"type": "array", "items": NAME.schema}]}),
            "The channels, by name.",
        ),
        "routers": Key(table(ROUTER, "router"), "The routers, by name."),
        "alerts": Key(ALERTS, "Who is told about trouble, and when."),
        "accept_retention": Key(
            FLAG, "Run on SQS without a store, although it deletes messages after 14 days."
        ),
        "create": Key(FLAG, "With false, only check that queues and tables exist."),
    },
    _make_config,
    "the top level",
)


def json_schema() -> Schema:
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Shunter's rules file"}
    return head | CONFIG.schema | {"patternProperties": {f"^{ANCHOR_PREFIX}": {}}}
