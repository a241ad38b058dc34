import asyncio
import pickle
from itertools import islice
from operator import itemgetter

import pytest

EVERYTHING = list(range(10))


def stop_at_3(messages):
    for message in messages:
        if message.json() == 3:
            break


def stop_at_the_last(messages):
    for at, _ in enumerate(messages):
        if at == len(messages) - 1:
            break


def count_up_to_3(messages):
    stop_at_3(messages[at] for at in range(len(messages)))


def ids(messages):
    return [message.id for message in messages]


def in_order(messages):
    return sorted(messages, key=lambda message: message.json())


def left_after(make_app, *steps):
    app = make_app(kfz={})
    app.send_many("kfz", EVERYTHING)
    with app.receive("kfz", max=10) as messages:
        for step in steps:
            step(messages)
    assert {(each.attempt, each.lost) for each in app.peek("kfz")} <= {(1, 0)}
    return [each.json() for each in app.peek("kfz")]


PARTIAL = {
    "break": (stop_at_3, EVERYTHING[3:]),
    "break at the last": (stop_at_the_last, [9]),
    "break at the last of a slice": (lambda messages: stop_at_the_last(messages[:4]), EVERYTHING[3:]),
    "enumerate": (lambda messages: stop_at_3(map(itemgetter(1), enumerate(messages))), EVERYTHING[3:]),
    "zip": (lambda messages: list(zip(messages, "abc", strict=False)), EVERYTHING[3:]),
    "islice": (lambda messages: list(islice(messages, 4)), EVERYTHING[3:]),
    "reversed": (lambda messages: stop_at_3(reversed(messages)), EVERYTHING[:4]),
    "copy": (lambda messages: stop_at_3(messages.copy()), EVERYTHING[3:]),
    "slice": (lambda messages: ids(messages[:3]), EVERYTHING[3:]),
    "break in a slice": (lambda messages: stop_at_3(messages[1:]), [0, *EVERYTHING[3:]]),
    "indexes": (count_up_to_3, EVERYTHING[3:]),
    "a map that never runs": (lambda messages: map(print, messages), EVERYTHING),
}


@pytest.mark.parametrize("way", PARTIAL)
def test_what_may_be_unhandled_goes_back_whatever_else_read_the_whole_batch(make_app, way):
    step, left = PARTIAL[way]
    assert left_after(make_app, ids, in_order, step, list, len) == left


@pytest.mark.parametrize(
    ("step", "left"),
    [
        (stop_at_3, EVERYTHING[3:]),
        (lambda messages: messages[0], EVERYTHING[1:]),
        (lambda messages: messages[-1], EVERYTHING[:-1]),
        (lambda messages: messages[:4], EVERYTHING[4:]),
        (lambda messages: [messages.pop(0) for _ in range(4)], EVERYTHING[3:]),
        (lambda messages: (messages.reverse(), stop_at_3(messages)), EVERYTHING[:4]),
        (lambda messages: (stop_at_3(messages), messages.ack(messages[3])), EVERYTHING[4:]),
    ],
)
def test_only_the_part_that_was_read_is_acknowledged(make_app, step, left):
    assert left_after(make_app, step) == left


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [ids],
        [in_order, ids],
        [pickle.dumps],
        [lambda messages: list(reversed(messages))],
        [lambda messages: list(zip(EVERYTHING, messages, strict=False))],
        [lambda messages: (messages[0], messages[-1]), ids],
        [lambda messages: messages.reject(messages[:2]), ids],
        [lambda messages: [ids(messages[at : at + 3]) for at in range(0, 10, 3)]],
        [lambda messages: [messages[at] for at in range(10)]],
        [lambda messages: [messages.pop() for _ in range(10)]],
        [stop_at_3, lambda messages: messages.ack()],
    ],
)
def test_a_batch_that_was_handled_whole_is_acknowledged_whole(make_app, steps):
    assert left_after(make_app, *steps) == []


def test_to_reach_the_one_message_that_was_asked_for_is_to_handle_it(make_app):
    app = make_app(kfz={})
    app.send("kfz", 1)
    with app.receive("kfz") as messages:
        next(iter(messages))
    assert list(app.peek("kfz")) == []


def test_a_search_beside_a_loop_cannot_bring_the_same_batch_back_for_ever(make_app):
    assert left_after(make_app, lambda messages: any(each.id for each in messages), ids) == EVERYTHING[1:]


def test_a_loop_that_gets_nowhere_is_told_how_to_acknowledge(make_app, caplog):
    assert left_after(make_app, lambda messages: next(iter(messages))) == EVERYTHING
    assert "messages.ack(message)" in caplog.text


@pytest.mark.slow
def test_returning_from_a_loop_under_asyncio_acknowledges_only_what_was_passed(make_app, broker_url):
    app = make_app(broker_url, kfz={})
    app.send_many("kfz", range(4))
    handled = []

    async def take(most):
        async with app.aio.receive("kfz", max=10, wait=60) as messages:
            ids(messages)
            for at, message in enumerate(messages):
                if at == most and len(messages) > most + 1:
                    return
                handled.append(message.json())

    asyncio.run(take(1))
    while len(handled) < 4:
        before = len(handled)
        asyncio.run(take(10))
        assert len(handled) > before
    assert sorted(handled) == [0, 1, 2, 3]
