"""Tests that need a node with its own settings, and no shortcut for new queues."""

import subprocess
import textwrap
import threading
from contextlib import closing

import pytest

from shunter.errors import BrokerError, MessageTooLarge
from shunter.outcomes import ACK
from tests.brokers.rabbitmq.tools import (
    declared,
    drain,
    fill,
    ids,
    parcels,
    reader,
    take,
)
from tests.support.ports import free_port
from tests.support.rabbitmq import RabbitServer
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return free_port(), folder


@pytest.fixture(scope="module")
def node(tls):
    port, folder = tls
    settings = f"""
        listeners.ssl.1 = 127.0.0.1:{port}
        ssl_options.certfile = {folder}/cert.pem
        ssl_options.keyfile = {folder}/key.pem
        max_message_size = 100000
        consumer_timeout = 3000
    """
    with RabbitServer(textwrap.dedent(settings)) as server:
        yield server


@pytest.fixture
def rabbitmq_url(node):
    with node.vhost() as url:
        yield url


def test_tls_works_and_checks_the_certificate_and_its_name(connect, rabbitmq_url, tls):
    port, folder = tls
    url = f"amqps://guest:guest@127.0.0.1:{port}/{rabbitmq_url.rpartition('/')[2]}"
    trusting = f"{url}?cacertfile={folder}/cert.pem"
    for refused in (url, trusting.replace("127.0.0.1", "localhost")):
        with pytest.raises(BrokerError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(refused).describe("kfz")
    broker = connect(trusting)
    channel = declared(broker)
    fill(broker, channel, 20, b"x" * 90_000)
    assert len(drain(broker, channel, 20)) == 20


def test_a_body_over_the_brokers_own_limit_is_too_large(broker):
    channel = declared(broker)
    big, small = parcels(1, b"x" * 100_001) + parcels(1)
    assert isinstance(broker.send(channel, [big])[0], MessageTooLarge)
    assert list(broker.send(channel, [small, big, small])) == [1]


def test_a_handler_that_outlasts_the_consumer_timeout_is_named_and_counted(broker, caplog):
    channel = declared(broker)
    fill(broker, channel, 1)
    consumer = reader(broker, channel)
    slow = take(consumer)
    eventually(lambda: '"consumer_timeout"' in caplog.text)
    assert consumer.settle({ACK: slow}) == slow
    assert take(consumer)[0].lost == 1


def test_a_handler_that_always_outlasts_the_consumer_timeout_does_not_loop_for_ever(make_app, rabbitmq_url):
    app, go = make_app(rabbitmq_url, kfz={"max_attempts": 2, "backoff": "10ms"}), threading.Event()
    app.handler("kfz", concurrency=4)(lambda claim: go.wait() and None)
    app.send("kfz", {})
    with app.start():
        eventually(lambda: app.status()["kfz"].dead)
        go.set()
    [letter] = app.dead_letters("kfz")
    assert (letter.reason, letter.attempts, "longer than the broker" in letter.detail) == ("failed", 2, True)


def test_an_alarm_fails_sends_by_name_while_acknowledgements_go_on(broker, node):
    channel, other = declared(broker), declared(broker, "other")
    fill(broker, channel, 2)
    node.ctl("set_vm_memory_high_watermark", "0")
    try:
        eventually(lambda: broker.send(other, parcels(1), timeout=2))
        (error,) = broker.send(other, parcels(1), timeout=0.1).values()
        assert ("low on memory" in str(error), error.outcome_unknown) == (True, False)
        with closing(reader(broker, channel)) as consumer:
            for _ in range(2):
                consumer.settle({ACK: take(consumer)})
    finally:
        node.ctl("set_vm_memory_high_watermark", "0.4")
    fill(broker, other, 1)
    assert broker.depth(channel) == 0


def test_what_was_confirmed_to_a_brand_new_queue_survives_a_kill(broker, node):
    channel = declared(broker)
    fill(broker, channel, 1)
    node.kill()
    node.start()
    assert broker.send(channel, parcels(2)[1:], delay=2) == {}
    node.kill()
    node.start()
    assert ids(drain(broker, channel, 2)) == ["m0", "m1"]
