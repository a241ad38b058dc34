"""Three nodes, of which one is killed. A queue is led by the node through which it was declared."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from shunter.brokers.rabbitmq import RabbitBroker
from shunter.config.model import Channel
from shunter.errors import BrokerError, ChannelFull
from shunter.outcomes import ACK, Requeue
from tests.brokers.rabbitmq.tools import (
    FAILED,
    BareClient,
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
    write_former,
)
from tests.support.processes import Project
from tests.support.rabbitmq import RabbitCluster
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with RabbitCluster() as cluster:
        yield cluster


@pytest.fixture
def url(cluster):
    with cluster.vhost() as url:
        yield url


@pytest.fixture
def via(cluster, url):
    """Open a broker whose URL names these nodes."""
    with ExitStack() as stack:
        yield lambda *nodes: stack.enter_context(closing(RabbitBroker(cluster.url_via(nodes, url))))


def answer(call):
    """What `call` returns once the broker answers."""

    def attempt():
        with suppress(BrokerError):
            return [call()]

    return eventually(attempt)[0]


@pytest.mark.parametrize("number", range(3))
def test_all_goes_on_without_the_node_that_led_every_queue(cluster, url, via, number):
    doomed, *others = cluster.nodes[number:] + cluster.nodes[:number]
    broker = via(doomed, *others)
    plain, limited, ordered = channels = [
        Channel("plain"),
        Channel("limited", max_length=3),
        Channel("ordered", fifo=True, on_exhausted="dead"),
    ]
    broker.declare(channels, update=True)
    broker.post_notice("worker", {plain: "1"}, 600)
    broker.bury(plain, parcels(1), FAILED)
    assert broker.send(limited, parcels(1), delay=600) == {}
    fill(broker, ordered, 2)
    consumer = reader(broker, ordered)
    consumer.settle({Requeue(0, "no"): take(consumer)})
    assert cluster.leader("shunter.channels", url) is cluster.leader("ordered", url) is doomed
    witness = via(others[0])
    doomed.kill()

    with ThreadPoolExecutor(3) as pool:
        sent = pool.map(witness.send, channels, [parcels(1), parcels(1), parcels(200)[2:]])
        assert answer(lambda: witness.stored_settings(channels)) == {it.name: it for it in channels}
        assert list(sent) == [{}, {}, {}]
    assert isinstance(eventually(lambda: broker.send(limited, parcels(1)))[0], ChannelFull)

    broker.declare([*channels, Channel("new", fifo=True, on_exhausted="dead")], update=True)
    assert broker.notices(plain) == {"worker": "1"}
    (head,) = take(consumer)
    assert (head.id, head.attempt) == ("m0", 2)
    consumer.settle({ACK: [head]})
    consumer.close()
    assert ids(drain(broker, ordered, 199)) == ids(parcels(200)[1:])

    with closing(reader(broker, plain)) as consumer:
        consumer.settle({Requeue(0.1, "no"): take(consumer)})
        consumer.settle({Requeue(0.3, awaited=False): take(consumer)})
        consumer.settle({FAILED: take(consumer)})
    assert len(dead_letters(broker, plain, 2)) == 2
    assert broker.stats([limited])["limited"].delayed == 1


@pytest.mark.parametrize("connected_to_it", [True, False])
def test_traffic_loses_nothing_when_its_queues_leader_is_killed(cluster, via, connected_to_it):
    doomed, *others = cluster.nodes
    channel = declared(via(doomed))
    broker = via(doomed, *others) if connected_to_it else via(*others)
    assert len(move_through(broker, channel, doomed.kill)) == 2000


def test_a_retry_arrives_while_the_node_that_led_its_channel_is_down(cluster, url, via):
    doomed, *others = cluster.nodes
    broker = via(doomed, *others)
    channel = declared(broker)
    fill(broker, channel, 1)
    consumer = reader(broker, channel)
    consumer.settle({Requeue(0.3, "no"): take(consumer)})
    held = take(consumer)
    assert cluster.leader("shunter.retry.max500ms.kfz", url) is not doomed
    consumer.settle({Requeue(0.3, "no"): held})
    doomed.kill()
    eventually(lambda: any(it.attempt == 3 for it in try_to_receive(consumer)))


def test_no_delayed_message_is_lost_when_a_wait_queues_leader_is_killed(cluster, url, via):
    broker = via(*cluster.nodes)
    channel = declared(broker)
    for parcel in parcels(2):  # After these, all the queues exist.
        assert broker.send(channel, [parcel], delay=3.9) == {}
    doomed = cluster.leader("shunter.delay.1000ms.kfz", url)
    for number, parcel in enumerate(parcels(60)[2:]):
        assert broker.send(channel, [parcel], delay=0.1 + number / 15) == {}
    doomed.kill()
    doomed.start()
    consumer, seen = reader(broker, channel), set()
    eventually(lambda: seen.update(ids(try_to_receive(consumer))) or len(seen) == 60)


def test_a_router_buries_nothing_and_the_commands_answer_with_a_node_down(cluster, url, via, tmp_path):
    doomed, *others = cluster.nodes
    with closing(BareClient(cluster.url_via([doomed], url))) as bare:
        bare.declare("classic")
    rules = f"""
        broker: {url}
        channels:
          eingang: {{fifo: true, on_exhausted: dead}}
          kfz: {{max_length: 1000}}
          ledger: {{fifo: true, on_exhausted: dead}}
        routers:
          r: {{from: eingang, rules: [{{to: [kfz, ledger]}}]}}
    """
    with closing(Project(tmp_path)) as project:
        project.write("shunter.yaml", rules)
        assert project.run("apply").returncode == 0
        broker = via(*others)
        fill(broker, Channel("eingang"), 20)
        doomed.kill()
        # Its messages come back as if it did not exist, and a router would bury them.
        theirs = Channel("theirs", queue="classic")
        (error,) = broker.send(theirs, parcels(1), timeout=3).values()
        assert isinstance(error, BrokerError)
        done = project.run("run", "--until-idle")
        assert done.returncode == 0, done.stderr
        counts = {name: (it.ready, it.dead) for name, it in project.app().status().items()}
        assert counts == {"eingang": (0, 0), "kfz": (20, 0), "ledger": (20, 0)}
        assert "kfz" in project.run("status").stdout
        assert "RabbitMQ" not in project.run("doctor").stdout


def test_the_catalog_of_release_0_1_is_not_taken_for_empty_while_its_node_is_down(cluster, url, via):
    doomed, survivor, _ = cluster.nodes
    with closing(BareClient(cluster.url_via([doomed], url))) as bare:
        write_former(bare, "shunter.catalog", {"channels": {"kfz": {"name": "kfz", "max_size": 10}}})
    doomed.kill()
    broker = via(survivor)
    with pytest.raises(BrokerError):
        broker.declare([Channel("kfz")], update=True)
    doomed.start()
    answer(lambda: declared(broker, "other"))
    doomed.kill()
    started = via(survivor)
    assert answer(lambda: started.stored_settings([Channel("kfz")])) == {"kfz": Channel("kfz", max_size=10)}


def test_a_worker_starts_and_retries_while_classic_queues_are_down_with_their_node(cluster, url, via):
    doomed, survivor, _ = cluster.nodes
    with closing(BareClient(cluster.url_via([doomed], url))) as bare:
        bare.declare("theirs")
        write_former(bare, "shunter.catalog", {})
        write_former(bare, "shunter.head.kfz", {})
    ordered = declared(via(survivor), fifo=True)
    doomed.kill()
    broker = via(survivor)
    broker.declare([ordered, Channel("adopted", queue="theirs")], update=True)
    fill(broker, ordered, 1)
    for attempt in (1, 2):
        with closing(reader(broker, ordered)) as consumer:
            (head,) = take(consumer)
            assert head.attempt == attempt
            consumer.settle({Requeue(0, "no"): [head]})


def test_without_a_majority_nothing_looks_empty_or_full(cluster, via):
    *doomed, survivor = cluster.nodes
    first = via(doomed[0])
    channel = declared(first, max_length=10)
    first.post_notice("worker", {channel: "1"}, 600)
    fill(first, channel, 1)
    for node in doomed:
        node.kill()
    (error,) = via(survivor).send(channel, parcels(1), timeout=1).values()
    assert isinstance(error, BrokerError)
    looks = [("stored_settings", [channel]), ("stats", [channel]), ("notices", channel)]
    with ThreadPoolExecutor(3) as pool:
        asked = [pool.submit(getattr(via(survivor), name), argument) for name, argument in looks]
    assert all(isinstance(each.exception(), BrokerError) for each in asked)
