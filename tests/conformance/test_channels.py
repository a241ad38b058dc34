import pytest

from shunter.config.model import Channel
from shunter.errors import ShunterError, UnknownChannel, Unsupported
from tests.support.rig import FAILED, bodies, parcel
from tests.support.waiting import eventually


def test_looking_at_a_missing_channel_creates_nothing(rig):
    assert rig.broker.stats([Channel("claims")]) == {}
    assert rig.broker.describe("claims") is None
    assert "claims" not in rig.broker.channel_names()


def test_a_sender_needs_only_the_url_and_the_name(rig):
    channel = rig.channel()
    sender = rig.open()
    assert sender.send(sender.describe("claims"), [parcel("hello")]) == {}
    assert bodies(rig.reader(channel).take(1)) == ["hello"]


def test_a_channel_is_described_as_it_was_declared(rig):
    channel = rig.channel(fifo=True, on_exhausted="dead", max_size=5000)
    described = rig.open().describe("claims", channel)
    assert (described.name, described.fifo, described.max_size) == ("claims", True, 5000)


def test_declaring_again_keeps_the_messages(rig):
    channel = rig.channel()
    rig.send(channel, "kept")
    rig.open().declare([channel], update=False)
    rig.open().declare([Channel("claims", max_attempts=2)], update=True)
    assert bodies(rig.reader(channel).take(1)) == ["kept"]


def test_check_only_mode_accepts_what_exists_and_creates_nothing(rig):
    channel = rig.channel()
    checker = rig.open(create=False)
    checker.declare([channel], update=True)
    with pytest.raises(ShunterError, match="other"):
        checker.declare([Channel("other")], update=True)
    assert rig.broker.describe("other") is None


def test_a_send_to_a_missing_channel_is_refused_and_creates_nothing(rig):
    rig.channel()
    errors = rig.broker.send(Channel("missing"), [parcel(), parcel()])
    assert {index: type(error) for index, error in errors.items()} == {0: UnknownChannel, 1: UnknownChannel}
    assert rig.broker.describe("missing") is None


def test_a_sender_notices_that_its_channel_was_deleted(rig):
    channel = rig.channel()
    rig.send(channel, "before")
    rig.open().delete(channel)
    assert isinstance(rig.broker.send(channel, [parcel()])[0], UnknownChannel)
    assert rig.open().describe("claims") is None


def test_channels_do_not_share_messages(rig):
    first, second = rig.channel("first"), rig.channel("second")
    rig.send(first, "one")
    rig.send(second, "two")
    reader = rig.reader(second)
    assert bodies(reader.take(1) + reader.rest()) == ["two"]


def test_counts_follow_a_message_through_its_life(rig):
    channel = rig.channel()
    rig.send(channel, 1, 2, 3)
    rig.await_counts(channel, ready=3, leased=0, delayed=0, dead=0)
    assert rig.broker.depth(channel) == 3
    assert rig.broker.unfinished([channel])
    reader = rig.reader(channel)
    reader.finish(1, FAILED)
    reader.finish(2)
    rig.await_counts(channel, ready=0, leased=0, delayed=0, dead=1)
    eventually(lambda: not rig.broker.unfinished([channel]))


def test_a_leased_message_is_unfinished(rig):
    channel = rig.channel()
    rig.send(channel, 1)
    rig.reader(channel).take(1)
    rig.await_counts(channel, ready=0)
    assert rig.broker.unfinished([channel])


def test_purging_erases_waiting_messages_and_keeps_dead_letters(rig):
    channel = rig.channel()
    rig.broker.bury(channel, [parcel("dead")], FAILED)
    rig.send(channel, 1, 2, 3)
    rig.await_counts(channel, ready=3)
    assert rig.broker.purge(channel) == 3
    rig.await_counts(channel, ready=0, dead=1)


def test_browsing_shows_messages_in_order_and_takes_none(rig):
    channel = rig.channel()
    rig.send(channel, 1, 2, 3)
    try:
        seen = bodies(rig.broker.browse(channel))
    except Unsupported as refusal:
        pytest.skip(str(refusal))
    assert seen == ["1", "2", "3"]
    assert [(each.attempt, each.lost) for each in rig.reader(channel).take(3)] == [(1, 0)] * 3


def test_stored_settings_are_found_by_the_name_alone(rig):
    channel = rig.channel(fifo=True, on_exhausted="dead", types=("a",), version=3, earlier=("x" * 32,))
    assert rig.open().stored_settings([Channel("claims"), Channel("other")]) == {"claims": channel}


def test_of_two_writers_of_one_version_the_first_wins(rig):
    first = rig.channel(types=("first",), version=2)
    rig.channel(types=("second",), version=2)
    assert rig.open().stored_settings([first]) == {"claims": first}


def test_a_notice_shows_to_others_until_it_is_replaced_or_taken_down(rig):
    claims, orders, other = rig.channel(), rig.channel("orders"), rig.open()
    rig.broker.post_notice("worker-1", {claims: "old", orders: "old"}, 600)
    other.post_notice("worker-2", {claims: "new"}, 600)
    assert other.notices(claims) == {"worker-1": "old", "worker-2": "new"}
    rig.broker.post_notice("worker-1", {orders: "next"}, 600)
    assert (other.notices(claims), other.notices(orders)) == ({"worker-2": "new"}, {"worker-1": "next"})
    rig.broker.post_notice("worker-1", {}, 0)
    assert other.notices(orders) == {}


def test_a_notice_that_is_not_renewed_expires(rig):
    claims = rig.channel()
    rig.broker.post_notice("worker-1", {claims: "gone"}, 1)
    rig.broker.post_notice("worker-2", {claims: "stays"}, 600)
    eventually(lambda: rig.broker.notices(claims) == {"worker-2": "stays"})
