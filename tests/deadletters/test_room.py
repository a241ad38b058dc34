import pytest

from shunter.deadletters import channels
from tests.deadletters.support import bury, by_line, numbered, on


@on("sqlite", "postgres", "rabbitmq")
@pytest.mark.parametrize(("delayed", "fitting"), [(3, 0), (1, 2)])
def test_a_dry_run_and_the_redrive_agree_on_the_room_beside_delayed_messages(anywhere, delayed, fitting):
    app = anywhere(kfz={"max_length": 3})
    bury(app, "kfz", numbered(3))
    app.send_many("kfz", numbered(delayed), delay="1h")
    dry, real = app.dead_letters("kfz").redrive(dry_run=True), app.dead_letters("kfz").redrive()
    assert (
        (dry.forecast.get("kfz", 0), dry.refused) == (real.redriven, real.refused) == (fitting, 3 - fitting)
    )


def test_a_move_counts_delayed_messages_too(on_sqlite):
    app = on_sqlite(old=None, kfz={"max_length": 3})
    app.send_many("old", numbered(3))
    app.send("kfz", 1, delay="1h")
    assert channels.move(app.brokers, "old", "kfz").moved == 2


def test_a_dry_run_foretells_the_overflow_behind_a_router(on_sqlite):
    app = on_sqlite({"r": by_line(kfz="kfz")}, eingang=None, kfz={"max_length": 3})
    bury(app, "eingang", [{"sparte": "kfz"}] * 3)
    app.send("kfz", 1, delay="1h")
    assert app.dead_letters("eingang").redrive(dry_run=True).forecast == {
        "kfz": 2,
        "dead in kfz as overflow": 1,
    }
    app.dead_letters("eingang").redrive()
    app.run(until_idle=True)
    assert [letter.reason for letter in app.dead_letters("kfz")] == ["overflow"]
