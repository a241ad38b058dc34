import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from shunter.brokers.rabbitmq import RabbitBroker, driver, topology
from shunter.errors import BrokerError, ChannelFull, ConfigError, UnknownChannel
from shunter.outcomes import ACK, Requeue
from tests.brokers.rabbitmq.tools import (
    FAILED,
    dead_letters,
    declared,
    drain,
    fill,
    ids,
    move_through,
    parcels,
    reader,
    take,
    try_to_receive,
)
from tests.support.waiting import eventually


def test_cut_connections_under_load_lose_nothing(connect, proxy):
    broker = connect(proxy.url)
    assert len(move_through(broker, declared(broker), proxy.cut)) == 2000


def test_a_killed_broker_loses_nothing_and_work_resumes(broker, rabbitmq_server):
    channel, slow = declared(broker), declared(broker, "slow")
    assert broker.send(slow, parcels(1), delay=1) == {}
    restarts = iter([lambda: (rabbitmq_server.kill(), rabbitmq_server.start()), lambda: None])
    assert len(move_through(broker, channel, lambda: next(restarts)())) == 2000
    assert ids(drain(broker, slow, 1)) == ["m0"]


def test_a_wait_queue_whose_creation_a_kill_cut_short_is_made_anew(
    broker, rabbitmq_server, rabbitmq_url, monkeypatch
):
    def kill_as_if_in_the_creation():
        """The broker has the queue on its list, and none of its data."""
        name = f'rabbit_misc:r(<<"{rabbitmq_url.rpartition("/")[2]}">>, queue, <<"shunter.delay.500ms.kfz">>)'
        erase = "ra:force_delete_server(quorum_queues, amqqueue:get_pid(Queue))"
        rabbitmq_server.ctl("eval", f"{{ok, Queue}} = rabbit_amqqueue:lookup({name}), {erase}.")
        rabbitmq_server.stop()

    channel = declared(broker, "kfz")
    with monkeypatch.context() as patched:
        patched.setattr(topology, "wait_until_saved", kill_as_if_in_the_creation)
        assert broker.send(channel, parcels(1), delay=0.5)
    rabbitmq_server.start()
    assert "had no leader" in str(broker.send(channel, parcels(1), delay=0.5, timeout=5))
    assert broker.send(channel, parcels(1), delay=0.5) == {}
    assert ids(drain(broker, channel, 1)) == ["m0"]


def test_a_settle_after_a_cut_reports_the_lease_as_lost_and_acknowledges_no_other(broker, connect, proxy):
    channel = declared(broker)
    fill(broker, channel, 1)
    consumer = reader(connect(proxy.url), channel)
    stale = take(consumer)
    proxy.cut()
    again = eventually(lambda: try_to_receive(consumer))
    assert consumer.settle({ACK: stale}) == stale
    assert consumer.settle({ACK: again}) == []


def test_a_send_in_an_outage_says_whether_it_may_have_been_stored(connect, proxy):
    broker = connect(proxy.url)
    channel = declared(broker)
    fill(broker, channel, 1)
    proxy.swallow(replies_only=True)
    errors = broker.send(channel, parcels(3000), timeout=0.5)
    assert len(errors) == 3000
    assert (errors[0].outcome_unknown, errors[2999].outcome_unknown) == (True, False)
    assert not broker.send(channel, parcels(1), timeout=0.5)[0].outcome_unknown
    proxy.refuse()
    assert not broker.send(channel, parcels(1))[0].outcome_unknown
    proxy.restore()
    fill(broker, channel, 1)


def test_a_reader_notices_swallowed_traffic_and_reconnects(broker, connect, proxy):
    channel = declared(broker)
    woken = threading.Event()
    consumer = connect(f"{proxy.url}?heartbeat=1").consume(channel, woken.set)
    assert consumer.receive(1) == []
    proxy.swallow()
    fill(broker, channel, 1)
    assert woken.wait(90)
    proxy.restore()
    assert ids(eventually(lambda: try_to_receive(consumer))) == ["m0"]


def test_sends_to_a_full_queue_disturb_no_other_sender(broker):
    full, roomy = declared(broker, max_length=1), declared(broker, "roomy", fifo=True)
    eventually(lambda: broker.send(full, parcels(1)))
    with ThreadPoolExecutor(3) as pool:
        refused = pool.map(broker.send, [full] * 30, [parcels(2)] * 30)
        assert [broker.send(roomy, parcels(300)) for _ in range(5)] == [{}] * 5
    assert [type(error) for errors in refused for error in errors.values()] == [ChannelFull] * 60
    eventually(lambda: len(broker._links[2]._connection.sessions) <= 4)


def test_a_deleted_destination_is_reported_and_never_confirmed(broker, bare):
    channel, other = declared(broker), declared(broker, "other")
    consumer = reader(broker, channel)
    consumer.receive(1)
    bare.channel.queue_delete("kfz")
    with ThreadPoolExecutor(2) as pool:
        gone, fine = pool.map(broker.send, [channel, other], [parcels(600)] * 2)
    assert ([type(error) for error in gone.values()], fine) == ([UnknownChannel] * 600, {})
    assert isinstance(broker.send(channel, parcels(1), delay=1)[0], UnknownChannel)
    with pytest.raises(UnknownChannel):
        eventually(lambda: consumer.receive(1))


def test_deleted_side_queues_are_made_again(broker, bare):
    channel = declared(broker)
    fill(broker, channel, 1)
    consumer = reader(broker, channel)
    consumer.settle({Requeue(0.01): take(consumer)})
    held = take(consumer)
    bare.channel.queue_delete("shunter.retry.max250ms.kfz")
    bare.channel.queue_delete("kfz-dead")
    consumer.settle({Requeue(0.01): held})
    consumer.settle({FAILED: take(consumer)})
    assert ids(dead_letters(broker, channel)) == ["m0"]


def test_a_message_stays_while_its_dead_letter_has_no_queue(broker, connect, bare):
    channel = declared(broker)
    fill(broker, channel, 2)
    consumer = reader(connect(create=False), channel)
    bad, good = take(consumer, 2)
    settlement = {FAILED: [bad], ACK: [good]}
    bare.channel.queue_delete("kfz-dead")
    with pytest.raises(BrokerError, match='no queue "kfz-dead"'):
        consumer.settle(settlement)
    bare.declare("kfz-dead")
    assert consumer.settle(settlement) == []
    assert ids(dead_letters(broker, channel)) == ["m0"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_makes_its_own_connection(broker):
    channel = declared(broker)
    fill(broker, channel, 1)
    if not (child := os.fork()):
        os._exit(len(broker.send(channel, parcels(1))))
    assert os.waitpid(child, 0)[1] == 0
    fill(broker, channel, 1)
    assert broker.depth(channel) == 3


def test_a_broker_that_is_down_is_one_plain_error_and_no_flood_in_the_log(caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        broker = RabbitBroker(f"amqp://127.0.0.1:{deaf.getsockname()[1]}")
        with closing(broker), pytest.raises(BrokerError, match=r"\d: it refused the connection"):
            broker.describe("kfz")
    assert [record.name for record in caplog.records if record.name.startswith("pika")] == []


def test_the_next_host_is_tried_when_one_refuses_or_is_silent(connect, rabbitmq_url, proxy):
    proxy.swallow()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        bad = f"127.0.0.1:{deaf.getsockname()[1]},127.0.0.1:{proxy.port}"
        channel = declared(connect())
        assert connect(rabbitmq_url.replace("@", f"@{bad},")).send(channel, parcels(1), timeout=4) == {}
        error = connect(f"amqp://guest:s3cret@{bad}").send(channel, parcels(1), timeout=0.5)[0]
    assert all(host in str(error) for host in bad.split(","))
    assert ("s3cret" in str(error), error.outcome_unknown) == (False, False)


def test_each_host_of_a_url_gets_the_login_the_virtual_host_and_the_options():
    nodes = driver.parameters("amqps://u:a,b%40@one:1,[::1]:2,[::2],four/v,w?heartbeat=3")
    assert [(it.host, it.port) for it in nodes] == [("one", 1), ("::1", 2), ("::2", 5671), ("four", 5671)]
    assert {(it.credentials.password, it.virtual_host, it.heartbeat) for it in nodes} == {("a,b@", "v,w", 3)}
    with pytest.raises(ConfigError, match="comma"):
        driver.parameters("amqp://one,/v")


def test_no_error_shows_the_password(connect, rabbitmq_url):
    with pytest.raises(BrokerError, match="ACCESS_REFUSED") as wrong:
        connect(rabbitmq_url.replace(":guest@", ":s3cret@")).describe("kfz")
    with pytest.raises(ConfigError) as malformed:
        RabbitBroker("amqp://user:s3cret/x@127.0.0.1")
    assert (
        "s3cret" not in f"{wrong.value} {wrong.value.__cause__} {malformed.value} {malformed.value.__cause__}"
    )
