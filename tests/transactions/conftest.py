import sqlite3
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import django
import psycopg
import pytest
import sqlalchemy
from django.conf import settings
from django.db import connections, transaction
from django.db.utils import load_backend
from django.utils.connection import ConnectionProxy
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from sqlalchemy.orm import Session

from shunter import App
from tests.support.databases import Database


@pytest.fixture
def database(sql_url):
    with Database(sql_url) as database:
        database.run("CREATE TABLE payouts (claim INTEGER)")
        yield database


@pytest.fixture
def app(sql_url, tmp_path):
    channels = {
        "claims": {"max_attempts": 1},
        "letters": {},
        "ordered": {"fifo": True},
        "small": {"max_length": 2, "max_size": 5},
        "elsewhere": {"broker": "other"},
    }
    with App(broker=sql_url, brokers={"other": f"sqlite:///{tmp_path}/other.db"}, channels=channels) as app:
        yield app


@pytest.fixture(params=["driver", "sqlalchemy-connection", "sqlalchemy-session", "django"])
def caller(request, database):
    """A service's own connection, with an `atomic()` block in that library's usual way."""
    with ExitStack() as stack:
        if request.param == "django":
            connection = stack.enter_context(django_connection(database))
            yield SimpleNamespace(connection=connection, atomic=lambda: transaction.atomic("service"))
            return
        if request.param == "driver":
            connection = database.connect()
            connection.row_factory = sqlite3.Row if database.sqlite else dict_row
        else:
            engine = sqlalchemy.create_engine(database.url.replace("postgresql:", "postgresql+psycopg:"))
            stack.callback(engine.dispose)
            connection = stack.enter_context(
                Session(engine) if "session" in request.param else engine.connect()
            )

        @contextmanager
        def atomic():
            try:
                yield
            except BaseException:
                connection.rollback()
                raise
            connection.commit()

        yield SimpleNamespace(connection=connection, atomic=atomic)


@contextmanager
def django_connection(database):
    if not settings.configured:
        settings.configure()
        django.setup()
    if database.sqlite:
        keys = {"ENGINE": "django.db.backends.sqlite3", "NAME": database.path}
    else:
        options = conninfo_to_dict(database.url)
        keys = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    keys = connections.configure_settings({"default": keys})["default"]
    with closing(load_backend(keys["ENGINE"]).DatabaseWrapper(keys, "service")) as wrapper:
        connections["service"] = wrapper
        yield ConnectionProxy(connections, "service")
        del connections["service"]


@pytest.fixture(params=["driver", "sqlalchemy-connection", "sqlalchemy-session"])
def connect_async(request, postgres_url):
    """An async function that gives a new async connection of each kind."""
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    async def connect():
        if request.param == "driver":
            return await psycopg.AsyncConnection.connect(postgres_url)
        url = postgres_url.replace("postgresql:", "postgresql+psycopg:")
        engine = create_async_engine(url, poolclass=sqlalchemy.NullPool)
        return AsyncSession(engine) if "session" in request.param else await engine.connect()

    return connect
