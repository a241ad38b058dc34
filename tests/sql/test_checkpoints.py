"""No checkpoint can meet the race that SQLite has before 3.51.3."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner

from shunter import once
from shunter.brokers.sql import sqlite_checkpoints
from shunter.brokers.sql.sqlite_lock import WriteLock
from shunter.cli.root import root
from tests.support.databases import Database
from tests.support.waiting import eventually


@pytest.fixture
def database(sqlite_url, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 40, 1))
    with Database(sqlite_url) as database:
        yield database


@pytest.fixture
def app(make_app):
    app = make_app(claims={})
    app.apply()
    return app


def test_the_releases_with_the_race_are_known():
    affected = [(3, 35, 0), (3, 44, 5), (3, 45, 0), (3, 50, 6), (3, 51, 0), (3, 51, 2)]
    mended = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]
    assert list(filter(sqlite_checkpoints.has_race, affected + mended)) == affected


def test_a_callers_commits_copy_nothing_from_the_log_while_we_hold_the_lock(app, database):
    connection, lock = database.connect(), app.brokers.default.database.lock
    size = os.path.getsize(database.path)
    assert lock.acquire(60)
    try:
        for _ in range(8):
            with connection:
                app.send("claims", bytes(900_000), connection=connection)
        assert os.path.getsize(database.path) == size
    finally:
        lock.release()
    app.send("claims", "")
    assert os.path.getsize(database.path) > 8 * 900_000


def test_the_log_stays_short_with_no_worker_and_after_the_app_has_closed(app, database):
    connection = database.connect()
    with connection:
        app.send("claims", "", connection=connection)
    app.close()
    connection.execute("CREATE TABLE scans AS SELECT zeroblob(9000000)")
    eventually(lambda: os.path.getsize(database.path) > 9_000_000)

    def restarted():
        with connection:
            connection.execute("INSERT INTO scans VALUES (1)")
        return not sqlite_checkpoints.is_long(f"{database.path}-wal")

    eventually(restarted)
    connection.close()
    eventually(lambda: not sqlite_checkpoints._keepers[database.path].is_alive())


def test_a_sqlite_without_the_race_keeps_its_own_checkpoints(app, database, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 3))
    connection = database.connect()
    app.send("claims", "", connection=connection)
    assert connection.execute("PRAGMA wal_autocheckpoint").fetchall() == [(1000,)]


@pytest.mark.parametrize("erased", [0, 8])
def test_the_checkpoint_after_erasing_never_starts_on_a_log_that_is_copied_whole(app, database, erased):
    app.send_many("claims", [bytes(900_000)] * erased)
    database.run("PRAGMA wal_checkpoint")
    uncopied = []

    def last_ref(uri):
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            return connection.execute("SELECT last_ref FROM shunter_meta").fetchall()

    def look(statement):
        if "wal_checkpoint" in statement:
            uncopied.append(last_ref(database.path) != last_ref(f"file:{database.path}?immutable=1"))

    with app.brokers.default.database.write(erasing=True) as session:
        session._cursor.connection.set_trace_callback(look)
        session.run("DELETE FROM shunter_messages")
    assert uncopied == [True]


@pytest.mark.parametrize("words", [("forget", "payout", "1"), ("prune", "--older-than", "0s")])
def test_the_once_command_writes_only_in_its_turn(app, database, monkeypatch, words):
    with database.connect() as connection:
        once(connection, "payout", 1)
    waiting, wait = threading.Event(), WriteLock._lock_within
    monkeypatch.setattr(WriteLock, "_lock_within", lambda *args: waiting.set() or wait(*args))
    lock = app.brokers.default.database.lock

    def shunter(*words):
        return CliRunner().invoke(root, ["once", *words, "--database", database.url])

    with ThreadPoolExecutor(1) as pool:
        assert lock.acquire(60)
        try:
            assert "payout" in shunter("list").output
            command = pool.submit(shunter, *words)
            eventually(lambda: waiting.is_set() or command.done())
            assert database.run("SELECT key FROM shunter_once") == ["1"]
        finally:
            lock.release()
    assert (command.result().exit_code, database.run("SELECT key FROM shunter_once")) == (0, [])
