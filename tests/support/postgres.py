"""A private PostgreSQL cluster on loopback, a database for each test, PgBouncer, and a failover.

With SHUNTER_TEST_POSTGRES set, the databases of `postgres_url` are made on that server instead.
"""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.missing import missing
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


def _program(name):
    """Debian keeps servers off the PATH of ordinary users."""
    versions = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *versions, "/usr/sbin"]))


def _answers(url):
    with suppress(psycopg.OperationalError), psycopg.connect(url, connect_timeout=10):
        return True
    return False


class _Server:
    """A server process with a folder and a port of its own. Neither server will run as root."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="shunter-postgres-"))
        self._options = {"cwd": self.folder}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.port = free_port()
        self._process = None

    def __enter__(self):
        with ExitStack() as unless_started:
            unless_started.push(self)
            self.start()
            unless_started.pop_all()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def _launch(self, *command):
        if self._process:
            return
        log = self.folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, **self._options)
        eventually(lambda: self._process.poll() is not None or _answers(self.url))
        assert self._process.poll() is None, log.read_text()

    def _end(self, how):
        if self._process:
            self._process.send_signal(how)
            self._process.wait()
            self._process = None

    def stop(self):
        """Shut down cleanly, cutting off the clients."""
        self._end(signal.SIGINT)

    def kill(self):
        """End at once and write nothing more, so that the next start has to recover."""
        self._end(signal.SIGQUIT)


class PostgresServer(_Server):
    """`with PostgresServer() as server, server.database() as url:`. Commits are synced as usual."""

    def __init__(self, *, private=False, standby_of=None, **settings):
        super().__init__()
        self._given = None if private else os.environ.get("SHUNTER_TEST_POSTGRES")
        self._standby_of = standby_of
        self._settings = {"max_connections": 300, "unix_socket_directories": "", **settings}
        self.url = self._given or f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def start(self):
        if self._given:
            return
        if not (self.folder / "data").exists():
            if self._standby_of:
                make = [_program("pg_basebackup"), "-R", "-cfast", f"-d{self._standby_of.url}"]
            else:
                make = [_program("initdb"), "-Upostgres", "-Atrust", "-EUTF8", "--no-locale"]
            subprocess.run([*make, "-Ddata", "-N"], check=True, stdout=subprocess.DEVNULL, **self._options)
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        self._launch(_program("postgres"), "-Ddata", "-h127.0.0.1", f"-p{self.port}", *settings)

    def __exit__(self, *_):
        self._given = None
        super().__exit__()

    def _end(self, how):
        if self._given:
            pytest.skip("The server in SHUNTER_TEST_POSTGRES is not ours to stop.")
        super()._end(how)

    @contextmanager
    def database(self):
        """The URL of a new, empty database."""
        name = f"test_{uuid.uuid4().hex}"
        self.administer(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(self.url)._replace(path=f"/{name}").geturl()
        finally:
            self.start()  # A test may have left it down.
            self.administer(f"DROP DATABASE {name} WITH (FORCE)")

    def administer(self, statement):
        """Commit one statement, and return the first column of its rows."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return [row[0] for row in cursor] if cursor.description else []

    def set(self, name, value):
        """Change a setting for the whole server, open connections included."""
        self.administer(f"ALTER SYSTEM SET {name} = '{value}'")
        self.administer("SELECT pg_reload_conf()")
        eventually(lambda: self.administer(f"SHOW {name}") == [value])


class PostgresCluster(ExitStack):
    """A primary, a synchronous standby, and an address that leads to one of them.

    `with PostgresCluster() as cluster:` gives `cluster.url`, which goes through the `Proxy` in
    `cluster.address`. No commit that was confirmed while there was a standby is lost in a failover.
    """

    def __enter__(self):
        with ExitStack() as stack:
            stack.push(self)
            self.primary = self.enter_context(PostgresServer(private=True))
            self.rebuild_standby()
            self.address = self.enter_context(Proxy(self.primary.url))
            self.url = self.address.url
            stack.pop_all()
        return self

    def point_at(self, server):
        """Lead the address to `self.primary` or `self.standby`, and break the open connections."""
        self.address.lead_to(server.url)
        self.address.cut()

    def lose_primary(self):
        """Kill the primary. The address leads to the standby, which is read-only until `promote`."""
        self.primary.kill()
        self.point_at(self.standby)

    def promote(self):
        """Make the standby the primary, and kill the old one. Connections to the standby stay open."""
        self.primary.kill()
        self.primary, self.standby = self.standby, None
        self.primary.set("synchronous_standby_names", "")  # Or its commits would wait for the next standby.
        assert self.primary.administer("SELECT pg_promote()") == [True]
        self.address.lead_to(self.primary.url)

    def rebuild_standby(self):
        """Copy the primary to a new standby, and return once that has every commit and confirms each new one."""
        primary = self.primary
        self.standby = self.enter_context(PostgresServer(private=True, standby_of=primary))
        primary.set("synchronous_standby_names", "*")
        [written] = primary.administer("SELECT pg_current_wal_flush_lsn()")
        caught_up = (
            f"SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND replay_lsn >= '{written}'"
        )
        eventually(lambda: primary.administer(caught_up))


class PgBouncer(_Server):
    """A pooler in transaction mode, whose clients meet another server connection each time."""

    def __init__(self, database_url):
        super().__init__()
        target = conninfo_to_dict(database_url)
        self.url = f"postgresql://{target['user']}@127.0.0.1:{self.port}/{target['dbname']}"
        keys = ("host", "port", "user", "password")
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = {' '.join(f'{key}={target[key]}' for key in keys if key in target)}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )

    def start(self):
        self._launch(_program("pgbouncer"), "pgbouncer.ini")


@pytest.fixture(scope="session")
def postgres_server():
    if not (os.environ.get("SHUNTER_TEST_POSTGRES") or _program("initdb")):
        missing("Install PostgreSQL (apt install postgresql), or set SHUNTER_TEST_POSTGRES to a URL.")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.database() as url:
        yield url


@pytest.fixture
def postgres_cluster():
    if not _program("pg_basebackup"):
        missing("Install PostgreSQL (apt install postgresql).")
    with PostgresCluster() as cluster:
        yield cluster


@pytest.fixture
def pgbouncer_url(postgres_url):
    """The database of `postgres_url`, through PgBouncer."""
    if not _program("pgbouncer"):
        missing("Install PgBouncer (apt install pgbouncer).")
    with PgBouncer(postgres_url) as pooler:
        yield pooler.url
