"""The private servers of a round, the disks that they write to, and each process's own way to them."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from tests.faults.plan import ROLES, SQL
from tests.support.databases import Database
from tests.support.postgres import PostgresCluster, PostgresServer
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RabbitCluster, RabbitServer
from tests.support.sqs import SqsServer

_ROOMY = "size=1g"
_SERIAL = {"sqlite": "INTEGER", "postgres": "BIGSERIAL"}


class Disk(ExitStack):
    """A tmpfs where we may mount one. Otherwise it is a plain folder, which cannot be filled."""

    def __init__(self):
        super().__init__()
        self.path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shunter-disk-")))
        self.mounted = self._mount("-t", "tmpfs", "-o", _ROOMY, "tmpfs")
        if self.mounted:
            self.callback(subprocess.run, ["umount", "--lazy", self.path], check=True)
        self.path.chmod(0o755)

    def _mount(self, *options):
        return subprocess.run(["mount", *options, self.path], capture_output=True).returncode == 0

    @contextmanager
    def full(self, spare=0):
        """Shrink it to what it holds, and fill the rest."""
        filler = self.path / "filler"
        while not self._mount("-o", f"remount,size={shutil.disk_usage(self.path).used + spare + 2**20}"):
            pass  # It has grown meanwhile.
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while not spare:
                file.write(bytes(4096))
        try:
            yield
        finally:
            assert self._mount("-o", f"remount,{_ROOMY}")
            filler.unlink(missing_ok=True)


class Broker(ExitStack):
    cluster = None

    def __init__(self, kind, lease):
        super().__init__()
        self.kind = kind
        self.server, self.proxies = None, {}
        with ExitStack() as stack:
            self.disk = None if kind == "sqs" else stack.enter_context(Disk())
            if kind == "sqlite":
                self.url = f"sqlite:///{self.disk.path / 'shunter.db'}"
            else:
                make = {"postgres": PostgresServer, "rabbitmq": RabbitServer, "sqs": SqsServer}[kind]
                with patch("tempfile.tempdir", self.disk and str(self.disk.path)):
                    self.server = stack.enter_context(make())
                # Heartbeats are what RabbitMQ has for a lease.
                self.url = self.server.url + (f"?heartbeat={lease}" if kind == "rabbitmq" else "")
                address = self.server.endpoint if kind == "sqs" else self.url
                self.proxies = {role: stack.enter_context(Proxy(address)) for role in ROLES}
            self.push(stack.pop_all())

    def url_for(self, role):
        return self.url if self.kind in ("sqlite", "sqs") else self.proxies[role].url


class Cluster(ExitStack):
    """Several servers as one broker. Its faults are those of its nodes, so it has no proxies and no disk."""

    server = disk = None

    def __init__(self, kind, lease):
        super().__init__()
        self.kind, self._lease = kind, lease
        self.cluster = self.enter_context({"postgres": PostgresCluster, "rabbitmq": RabbitCluster}[kind]())
        self.url = self.cluster.url

    def url_for(self, role):
        if self.kind == "postgres":
            return self.url
        nodes, first = self.cluster.nodes, ROLES.index(role) % 3
        return f"{self.cluster.url_via(nodes[first:] + nodes[:first])}?heartbeat={self._lease}"


class Site(ExitStack):
    def __init__(self, plan):
        super().__init__()
        kinds = dict(zip(("home", "far"), plan.brokers, strict=False))
        if plan.site == "sqs":
            kinds["store"] = "sqlite"
        with ExitStack() as stack:
            make = Cluster if plan.is_cluster else Broker
            self.brokers = {part: stack.enter_context(make(kind, plan.lease)) for part, kind in kinds.items()}
            self._home = home = self.brokers["home"]
            if home.kind in SQL:
                columns = f"place {_SERIAL[home.kind]} PRIMARY KEY, channel TEXT, id TEXT"
                Database(home.url).run(f"CREATE TABLE effects ({columns})")
            self.push(stack.pop_all())

    def keep_logs(self, folder):
        for broker in self.brokers.values():
            if broker.kind == "rabbitmq":
                for node in broker.cluster.nodes if broker.cluster else [broker.server]:
                    shutil.copy(node.log, folder / f"{node.name}.log")

    def urls(self, role):
        return {part: broker.url_for(role) for part, broker in self.brokers.items()}

    def environment(self, role):
        endpoint = {"AWS_ENDPOINT_URL": self._home.proxies[role].url} if self._home.kind == "sqs" else {}
        return {**os.environ, **endpoint, "DATABASE": self._home.url}

    def effects(self):
        if self._home.kind not in SQL:
            return []
        with Database(self._home.url) as database:
            return database.connect().execute("SELECT channel, id FROM effects ORDER BY place").fetchall()
