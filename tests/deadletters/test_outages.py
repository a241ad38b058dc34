"""The brake and the pause keep an outage from making dead letters, on every broker."""

import threading

import pytest

from tests.deadletters.support import EACH, on
from tests.support.waiting import eventually

BRAKED = {"brake": 3, "max_attempts": 1}
IN_ORDER = {"fifo": True, "on_exhausted": "dead"}


@pytest.mark.parametrize(
    ("anywhere", "fifo"),
    [("sqlite", False), ("rabbitmq", False), *((each, True) for each in EACH)],
    indirect=["anywhere"],
)
def test_an_outage_under_a_brake_kills_none_and_reorders_no_group(anywhere, fifo):
    app = anywhere(kfz=BRAKED | (IN_ORDER if fifo else {}))
    up, failures, done = threading.Event(), [], []

    @app.handler("kfz")
    def handle(number: int):
        if not up.is_set():
            failures.append(number)
            raise ConnectionError
        done.append(number)

    for number in range(20):
        app.send("kfz", number, group=f"g{number % 5}")
    with app.start():
        eventually(lambda: len(failures) >= 8)
        up.set()
        eventually(lambda: len(done) + app.status()["kfz"].dead == 20)
    assert sorted(done) == list(range(20))
    if fifo:
        assert sorted(done, key=lambda n: n % 5) == sorted(range(20), key=lambda n: n % 5)


@on("sqlite", "rabbitmq")
def test_bad_messages_under_a_brake_let_the_good_ones_through_and_die(anywhere):
    app = anywhere(kfz=BRAKED)
    app.handler("kfz")(lambda number: 1 / (number >= 6))
    app.send_many("kfz", range(10))
    assert app.run(until_idle=True)["done"] == 4
    assert sorted(letter.json() for letter in app.dead_letters("kfz")) == list(range(6))


def test_a_pause_holds_on_every_broker_that_has_a_store(open_app, broker_url, tmp_path):
    keys = {"broker": broker_url, "store": f"sqlite:///{tmp_path}/store.db", "channels": {"kfz": None}}
    app, operator = open_app(**keys), open_app(**keys)
    app.handler("kfz")(lambda claim: None)
    operator.pause("kfz")
    operator.send("kfz", {})
    assert app.run(until_idle=True) == {}
    operator.resume("kfz")
    assert app.run(until_idle=True) == {"done": 1}
