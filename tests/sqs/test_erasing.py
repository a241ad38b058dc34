"""A purge, and a change of `fifo`, erase no message that is sent while they run."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from shunter.brokers.sqs import erasing
from shunter.errors import BrokerError, ConfigError, Unsupported
from shunter.outcomes import Requeue
from tests.sqs.support import FIFO, KFZ, parcel, reader, take
from tests.support.waiting import eventually

both = pytest.mark.parametrize("channel", [KFZ, FIFO], ids=["standard", "fifo"])
ORDERED = replace(FIFO, name="kfz")


def before_each(broker, monkeypatch, action, step):
    call = broker._api.call

    def after_the_step(name, **request):
        if name == action:
            step()
        return call(name, **request)

    monkeypatch.setattr(broker._api, "call", after_the_step)


@both
@pytest.mark.parametrize("ahead", [0, pytest.param(200, marks=pytest.mark.slow)])
def test_a_purge_keeps_what_is_sent_after_it_began(broker, open_broker, monkeypatch, channel, ahead):
    sender, sent = open_broker(), []
    broker.send(channel, [parcel(group="a") for _ in range(15)])
    time.sleep(2 if ahead else 0)  # With clocks that disagree, up to a second more is spared.
    monkeypatch.setattr(
        erasing, "time", SimpleNamespace(**vars(time) | {"time": lambda: time.time() + ahead})
    )

    def send():
        sent.append(parcel(group="a"))
        assert sender.send(channel, sent[-1:]) == {}

    before_each(broker, monkeypatch, "receive_message", send)
    assert broker.purge(channel) == 15
    assert sender.stats([channel])[channel.name].ready == len(sent)
    first = take(reader(sender, channel))[0]
    assert (first.id, first.lost) == (sent[0].id, 0)


@both
def test_a_purge_is_refused_whole_while_a_message_waits_out_of_reach(broker, open_broker, channel):
    broker.send(channel, [parcel(group="a")])
    with closing(reader(broker, channel)) as consumer:
        taken = take(consumer)
        consumer.rest()
        consumer.settle({Requeue(600): taken})
    broker.send(channel, [parcel(group="b")])
    with pytest.raises(Unsupported, match=r"Nothing was erased.*Stop or pause its workers"):
        open_broker().purge(channel)
    stats = broker.stats([channel])[channel.name]
    assert (stats.ready, stats.delayed) == (1, 1)


@pytest.mark.slow
def test_an_empty_poll_does_not_end_a_purge(broker, sqs_server):
    broker.send(KFZ, [parcel() for _ in range(5)])
    with sqs_server.limited(empty_polls=100), pytest.raises(BrokerError, match="about 5 more"):
        broker.purge(KFZ)
    with sqs_server.limited(empty_polls=2):
        assert broker.purge(KFZ) == 5


@pytest.mark.slow
def test_no_send_is_confirmed_between_the_last_look_and_the_deletion(broker, open_broker, monkeypatch):
    sender, refused = open_broker(), []
    before_each(broker, monkeypatch, "delete_queue", lambda: refused.append(sender.send(KFZ, [parcel()])))
    broker.declare([ORDERED], update=True)
    assert [list(errors) for errors in refused] == [[0], [0]]
    assert sender.stored_settings([KFZ]) == {"kfz": ORDERED}


@pytest.mark.slow
def test_a_send_just_before_the_queue_closes_stops_the_change_and_reopens_it(
    broker, open_broker, monkeypatch
):
    sender, late = open_broker(), [parcel()]
    before_each(broker, monkeypatch, "set_queue_attributes", lambda: late and sender.send(KFZ, [late.pop()]))
    with pytest.raises(ConfigError, match="cannot change"):
        broker.declare([ORDERED], update=True)
    assert sender.send(KFZ, [parcel()]) == {}
    assert sender.stats([KFZ])["kfz"].ready == 2


@pytest.mark.slow
def test_a_queue_reopens_by_itself_if_the_change_is_killed(broker, monkeypatch):
    monkeypatch.setattr(erasing, "_CLOSED_FOR", 3)
    with erasing.closed_to_senders(broker._api, broker._queues.made_for(KFZ)):
        assert broker.send(KFZ, [parcel()])
        eventually(lambda: broker.send(KFZ, [parcel()]) == {})
