"""What a worker does in and after an outage."""

import threading

import pytest

from shunter import App
from shunter.brokers.sql.store import dead_counts
from shunter.errors import BrokerError
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


def test_an_outage_of_sqs_is_logged_once_and_so_is_its_end(sqs_server, sqs_url, monkeypatch, caplog):
    with Proxy(sqs_server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        with App(broker=sqs_url, channels={"kfz": {}}, accept_retention=True) as app:
            app.handler("kfz")(lambda body: None)
            with app.start() as worker:
                pump, errors = worker.pumps["kfz"], []
                step = pump._step

                def counted():
                    try:
                        step()
                    except BrokerError as error:
                        errors.append(error)
                        raise

                pump._step = counted
                proxy.refuse()
                eventually(lambda: len(errors) > 3)
                proxy.restore()
                eventually(lambda: pump.error is None)
    assert [caplog.text.count(words) for words in ("waits for its broker", "has its broker again")] == [1, 1]


def test_a_broker_that_stalls_keeps_no_lease_on_another_from_being_renewed(sqlite_url, postgres_url):
    go, started = threading.Event(), []
    with Proxy(postgres_url) as proxy:
        channels = {"stalled": {"broker": "far", "lease": 2}, "kfz": {"lease": 2}}
        with App(broker=sqlite_url, brokers={"far": proxy.url}, channels=channels) as app:
            for name in channels:
                app.handler(name)(lambda claim: started.append(claim) or (go.wait() and None))
                app.send(name, [name])
            with app.start(grace=1):
                eventually(lambda: len(started) == 2)
                proxy.swallow()
                kfz, ends = app.brokers.channel("kfz"), set()

                def is_renewed_often():
                    assert app.brokers.default.stats([kfz])["kfz"].leased
                    with app.brokers.default.database.read() as session:
                        ends.add(session.value("SELECT visible_at FROM shunter_deliveries"))
                    return len(ends) > 6

                try:
                    eventually(is_renewed_often)
                finally:
                    proxy.restore()
                    proxy.cut()
                    go.set()


@pytest.mark.slow
def test_a_broker_that_is_down_does_not_stop_the_collector_for_another(
    sqlite_url, rabbitmq_url, rabbitmq_server
):
    with rabbitmq_server.vhost() as other, Proxy(other) as proxy:
        channels = {"down": {"broker": "far"}, "kfz": {"max_attempts": 1}}
        with App(broker=rabbitmq_url, brokers={"far": proxy.url}, store=sqlite_url, channels=channels) as app:
            app.handler("kfz")(lambda claim: 1 / 0)
            with app.start():
                proxy.refuse()
                app.send("kfz", {})
                eventually(lambda: dead_counts(app.brokers.store) == {"kfz": 1})


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["sqlite", "postgres", "rabbitmq"])
def test_a_fifo_handler_that_outlives_its_worker_keeps_its_group_shut(make_app, request, broker):
    url, go, events = request.getfixturevalue(f"{broker}_url"), threading.Event(), []
    settings = {"fifo": True, "on_exhausted": "dead", "lease": 2}
    leaving, staying = make_app(url, kfz=settings), make_app(url, kfz=settings)

    @leaving.handler("kfz")
    def slow(number: int):
        events.append(f"{number} begins")
        go.wait()
        events.append(f"{number} ends")

    staying.handler("kfz")(lambda number: events.append(f"{number} elsewhere"))
    leaving.send_many("kfz", range(2), group="g")
    with leaving, leaving.start(grace="10ms"):
        eventually(lambda: events)
    with staying.start():
        clock = make_app(clock={})  # A delayed message tells when the lease would have run out.
        clock.send("clock", {}, delay=3)
        eventually(lambda: clock.status()["clock"].ready)
        go.set()
        eventually(lambda: len(events) == 3)
    assert events == ["0 begins", "0 ends", "1 elsewhere"]
