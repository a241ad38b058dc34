"""A PostgreSQL cluster whose primary changes, on a real primary and a real standby."""

import asyncio
import threading

import pytest

from shunter import App, Message, Transaction
from shunter.brokers.sql import postgres_news
from shunter.errors import BrokerError
from shunter.web import console
from tests.api.conftest import client_of
from tests.support.waiting import eventually
from tests.web.support import TOKEN, serving

pytestmark = pytest.mark.slow

PAY = "INSERT INTO payouts VALUES (%s)"


@pytest.fixture
def cluster(postgres_cluster):
    postgres_cluster.primary.administer("CREATE TABLE payouts (claim INTEGER)")
    return postgres_cluster


def visit_the_standby(cluster):
    cluster.point_at(cluster.standby)
    yield
    cluster.address.lead_to(cluster.primary.url)


def promote_the_standby(cluster):
    cluster.lose_primary()
    yield
    cluster.promote()


def make_the_primary_read_only(cluster):
    cluster.primary.set("default_transaction_read_only", "on")
    yield
    cluster.primary.set("default_transaction_read_only", "off")


def switch_over_and_leave_the_old_primary_up(cluster):
    cluster.primary.set("default_transaction_read_only", "on")
    yield
    cluster.primary.set("synchronous_standby_names", "")
    cluster.primary, cluster.standby = cluster.standby, None
    cluster.primary.set("synchronous_standby_names", "")
    cluster.primary.administer("SELECT pg_promote()")
    cluster.address.lead_to(cluster.primary.url)


OUTAGES = [
    visit_the_standby,
    promote_the_standby,
    make_the_primary_read_only,
    switch_over_and_leave_the_old_primary_up,
]


def test_no_confirmed_message_is_lost_in_two_failovers(cluster, make_app):
    app = make_app(cluster.url, claims={})
    app.send("claims", 1)
    cluster.lose_primary()
    cluster.promote()
    app.send("claims", 2)
    cluster.rebuild_standby()
    app.send("claims", 3)
    cluster.promote()
    assert app.status()["claims"].ready == 3


@pytest.mark.parametrize("outage", OUTAGES)
def test_everybody_recovers_by_themselves_and_no_attempt_is_spent(cluster, make_app, outage, monkeypatch):
    monkeypatch.setattr(postgres_news, "_PING_EVERY", 0.5)
    channels = {name: {"max_attempts": 1} for name in ("plain", "early", "late", "awaited")}
    worker, sender, onlooker = (make_app(cluster.url, **channels) for _ in range(3))
    running, go_on, attempts = set(), threading.Event(), set()

    def pause(message):
        attempts.add(message.attempt)
        running.add(message.channel)
        assert go_on.wait(90)

    @worker.handler("plain")
    def plain(message: Message):
        pause(message)

    @worker.handler("early")
    def begins_before_the_outage(message: Message, tx: Transaction):
        tx.connection.execute(PAY, [message.json()])
        pause(message)
        tx.connection.execute("SELECT 1")

    @worker.handler("late")
    def begins_in_the_outage(message: Message, tx: Transaction):
        pause(message)
        tx.connection.execute(PAY, [message.json()])

    @worker.handler("awaited")
    async def awaited(message: Message, tx: Transaction):
        await asyncio.to_thread(pause, message)
        try:
            await tx.connection.execute(PAY, [message.json()])
        except Exception as error:
            raise ValueError("the handler's own word for it") from error

    def send_one_each(first):
        for number, name in enumerate(channels, first):
            sender.send(name, number)

    with worker.start() as started:
        send_one_each(0)
        eventually(lambda: len(running) == len(channels))
        steps = outage(cluster)
        next(steps)
        with pytest.raises(BrokerError, match="read-only"):
            sender.send("plain", "refused")
        assert onlooker.status()["late"].dead == 0
        # What an old primary commits later is lost to any client.
        if outage is not switch_over_and_leave_the_old_primary_up:
            go_on.set()
            eventually(lambda: started.pumps["plain"].error and started.pumps["late"].error)
        else:
            cluster.primary.administer(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'shunter % %'"
            )
        next(steps, None)
        go_on.set()
        send_one_each(4)
        paid = "SELECT claim FROM payouts ORDER BY claim"
        eventually(lambda: len(cluster.primary.administer(paid)) >= 6)
        eventually(
            lambda: not any(now.ready + now.leased + now.delayed for now in onlooker.status().values())
        )
        eventually(
            lambda: cluster.primary.administer("SELECT 1 FROM pg_stat_activity WHERE query ^@ 'LISTEN'")
        )
        onlooker.pause("plain")
        eventually(lambda: started.pumps["plain"].paused)
    assert cluster.primary.administer(paid) == [1, 2, 3, 5, 6, 7]
    assert attempts == {1}
    assert not any(now.dead for now in onlooker.status().values())


def test_leases_are_renewed_again_after_a_visit_to_the_standby(cluster, make_app):
    app, done = make_app(cluster.url, claims={"lease": 2}), threading.Event()
    app.handler("claims")(lambda body: done.wait(90))
    app.send("claims", {"id": 1})

    def lease_ends():
        return cluster.primary.administer("SELECT visible_at FROM shunter.shunter_deliveries WHERE token > 0")

    with app.start():
        eventually(lease_ends)
        steps = visit_the_standby(cluster)
        next(steps)
        with pytest.raises(BrokerError):
            app.send("claims", "")
        before = lease_ends()
        next(steps, None)
        eventually(lambda: lease_ends() > before)
        done.set()


def test_a_worker_that_starts_on_the_standby_works_after_the_promotion(cluster, make_app):
    make_app(cluster.url, claims={}).send("claims", 1)
    eventually(lambda: make_app(cluster.standby.url, claims={}).status()["claims"].ready)
    cluster.lose_primary()
    app, handled = make_app(cluster.url, claims={}), []
    app.handler("claims")(handled.append)
    with app.start() as worker:
        eventually(lambda: worker.pumps["claims"].error)
        cluster.promote()
        eventually(lambda: handled)


def test_a_url_with_several_hosts_finds_the_primary_before_and_after_a_failover(cluster, make_app):
    ports = cluster.standby.port, cluster.primary.port
    apps = [
        make_app(f"postgresql://postgres@127.0.0.1:{first},127.0.0.1:{second}/postgres", claims={})
        for first, second in (ports, ports[::-1])
    ]
    for app in apps:
        app.send("claims", "before")
    cluster.promote()
    for app in apps:
        app.send("claims", "after")
    assert apps[0].status()["claims"].ready == 4


def test_the_store_of_another_broker_recovers_too(cluster, sqlite_url):
    with App(broker=sqlite_url, store=cluster.url, channels={"claims": {}}) as app:
        app.apply()
        app.pause("claims")
        steps = visit_the_standby(cluster)
        next(steps)
        with pytest.raises(BrokerError, match="read-only"):
            app.resume("claims")
        next(steps, None)
        app.resume("claims")
        assert not app.paused()


def test_the_http_api_refuses_sends_on_the_standby_and_takes_them_again(cluster, make_app):
    app = make_app(cluster.url, claims={})
    with serving(console(app, token=TOKEN)) as address, client_of(address) as client:

        def send():
            return client.post("/channels/claims/messages", json={"id": 1})

        assert send().is_success
        steps = visit_the_standby(cluster)
        next(steps)
        assert send().status_code == 503
        next(steps, None)
        assert send().is_success
    assert app.status()["claims"].ready == 2
