"""Subscriptions belong to the channel that is read, whatever its router is called."""

import logging

import msgspec
import pytest

from shunter.config.model import Rule
from shunter.deadletters import audit
from shunter.runtime.subscriptions import new_rule


@pytest.fixture
def app_reading(make_app, sql_url):
    def make(source, *others, router="events", **keys):
        app = make_app(sql_url, **{name: {} for name in (source, *others)})
        app.router(router, source=source, match="all", **(keys or {"dynamic": True}))
        return app

    return make


def reached(app, source):
    """The channels that one message gets to."""
    before = app.status()
    app.send(source, 1)
    app.run(until_idle=True)
    return {name for name, now in app.status().items() if now.ready > getattr(before.get(name), "ready", 0)}


def names(app, router="events"):
    return [rule.name for rule in app.subscriptions(router)]


def subscribe_as_earlier_release(app, to, *, name=None, ttl=None):
    [router] = app.config.routers.values()
    rule = new_rule(to, name, None)
    app.apply()
    app.brokers.store.records.write(f"subscription:{router.name}", rule.name, msgspec.json.encode(rule), ttl)
    if ttl is None:
        audit.record(app.brokers, "subscribe", router.source, rule.name)


def test_routers_of_one_name_in_two_apps_keep_their_subscribers_apart(app_reading):
    shop, bank = app_reading("orders", "parcels"), app_reading("payments", "ledger")
    shop.subscribe("events", "parcels", name="all")
    bank.subscribe("events", "ledger", name="all")
    bank.subscribe("events", "ledger", name="all")
    assert (reached(shop, "orders"), reached(bank, "payments")) == ({"parcels"}, {"ledger"})
    assert shop.unsubscribe("events", "all")
    assert (names(shop), names(bank)) == ([], ["all"])


def test_a_renamed_router_keeps_its_subscriptions(app_reading):
    app_reading("orders", "a", "b").subscribe("events", "a", name="mine")
    renamed = app_reading("orders", "a", "b", router="topic")
    assert reached(renamed, "orders") == {"a"}
    renamed.subscribe("topic", "b", name="mine")
    assert reached(renamed, "orders") == {"b"}
    assert renamed.unsubscribe("topic", "mine")
    assert names(app_reading("orders")) == []


@pytest.mark.parametrize(
    ("source", "keys"), [("sales", {}), ("orders", {"rules": [{"name": "all", "to": "b"}]})]
)
def test_subscriptions_that_a_changed_router_leaves_out_are_named_and_kept(app_reading, caplog, source, keys):
    app_reading("orders", "a").subscribe("events", "a", name="mine")
    changed = app_reading(source, "a", "b", **keys)
    assert "a" not in reached(changed, source)
    assert ": mine." in caplog.text
    assert "shunter unsubscribe orders NAME" in caplog.text
    assert reached(app_reading("orders", "a"), "orders") == {"a"}
    assert changed.unsubscribe("orders", "mine")
    assert names(app_reading("orders")) == []


@pytest.mark.parametrize("ttl", [None, 3600])
def test_each_app_takes_over_only_its_own_from_an_earlier_release(app_reading, caplog, ttl):
    caplog.set_level(logging.INFO, "shunter")
    shop, bank = app_reading("orders", "parcels"), app_reading("payments", "ledger")
    subscribe_as_earlier_release(shop, "parcels", ttl=ttl)
    subscribe_as_earlier_release(bank, "ledger", ttl=ttl)
    if ttl:
        bank.run(until_idle=True)  # Only the bank's file shows whose "ledger" is.
    assert (reached(shop, "orders"), reached(bank, "payments")) == ({"parcels"}, {"ledger"})
    assert 'now belong to the channel "orders": parcels' in caplog.text
    assert names(app_reading("orders", router="topic"), "topic") == ["parcels"]
    assert len(shop.brokers.store.records.time_left("subscription:events")) == (2 if ttl else 0)


def test_a_router_that_is_renamed_in_the_upgrade_keeps_its_subscriptions(app_reading):
    subscribe_as_earlier_release(app_reading("orders", "a"), "a")
    assert reached(app_reading("orders", "a", router="topic"), "orders") == {"a"}


def test_a_subscription_of_unknown_origin_still_counts_and_is_named(app_reading, caplog):
    subscribe_as_earlier_release(app_reading("orders", "theirs"), "theirs", ttl=3600)
    assert reached(app_reading("orders"), "orders") == {"theirs"}
    assert "until they are made again: theirs" in caplog.text


def test_a_worker_of_an_earlier_release_finds_old_and_new_subscriptions(app_reading):
    app = app_reading("orders", "a", "b")
    subscribe_as_earlier_release(app, "a")
    app.run(until_idle=True)
    app.subscribe("events", "b")
    stored = app.brokers.store.records.read("subscription:events")
    assert [msgspec.json.decode(stored[name], type=Rule) for name in "ab"] == app.subscriptions("events")


def test_the_audit_of_another_apps_subscription_does_not_take_away_one_with_a_ttl(app_reading):
    shop, bank = app_reading("orders", "a"), app_reading("payments", "b", router="topic")
    subscribe_as_earlier_release(shop, "a", name="all", ttl=3600)
    subscribe_as_earlier_release(bank, "b", name="all")
    assert (reached(shop, "orders"), reached(bank, "payments")) == ({"a"}, {"b"})


def test_delete_names_the_subscriptions_that_send_to_the_channel(project):
    project.write(
        "shunter.yaml", "channels: {events: , old: }\nrouters: {r: {from: events, match: all, dynamic: true}}"
    )
    project.app().subscribe("r", to="old", name="fraud")
    assert 'send to "old", and their copies become dead letters once it is gone: fraud.' in (
        project.run("delete", "old", "--yes").stderr
    )
