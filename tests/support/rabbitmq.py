"""A private RabbitMQ node or cluster on loopback, and a virtual host of its own for each test.

SHUNTER_TEST_RABBITMQ names a running node instead. It needs the management plugin, on port 15672
or at SHUNTER_TEST_RABBITMQ_API. SHUNTER_TEST_RABBITMQ_BIN names the folder of another installation.
"""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import pytest

from tests.support.missing import missing
from tests.support.ports import free_port
from tests.support.waiting import eventually

SETTINGS = """\
listeners.tcp.1 = 127.0.0.1:{amqp}
management.tcp.ip = 127.0.0.1
management.tcp.port = {http}
management_agent.disable_metrics_collector = true
distribution.listener.interface = 127.0.0.1
disk_free_limit.absolute = 50MB
log.console = true
log.file = false
"""
PEERS = """\
cluster_formation.peer_discovery_backend = classic_config
cluster_formation.classic_config.nodes.1 = {}
cluster_formation.classic_config.nodes.2 = {}
"""
ERLANG_FLAGS = (
    "+sbwt none +sbwtdcpu none +sbwtdio none "  # No busy-waiting.
    "-kernel inet_dist_use_interface {127,0,0,1} "
    "-rabbit channel_tick_interval 1000"  # How often "consumer_timeout" is checked.
)
# Before 3.12, a wait queue can stall in a failover until the node is back and this time has passed.
CLUSTER_FLAGS = "-rabbit dead_letter_worker_publisher_confirm_timeout 5000"  # Not three minutes.


def program(name):
    # Debian's commands on the PATH are wrappers that switch to the system's own node.
    folders = [os.environ.get("SHUNTER_TEST_RABBITMQ_BIN"), "/usr/lib/rabbitmq/bin", os.environ["PATH"]]
    path = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    return path or missing("Install RabbitMQ (apt install rabbitmq-server), or set SHUNTER_TEST_RABBITMQ.")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RabbitServer:
    """`settings` are more lines for rabbitmq.conf, and make the node a private one in any case.

    `joins` is a running node, with which this one forms a cluster. `flags` are for Erlang.
    """

    def __init__(self, settings="", joins=None, flags=""):
        self._flags = flags
        self._settings = settings
        self._joins = joins
        self.url = None if settings else os.environ.get("SHUNTER_TEST_RABBITMQ")
        self._private = not self.url
        self._node = None
        self.saved_at = 0.0  # When the newest queue will be safe from a kill.

    def __enter__(self):
        with ExitStack() as self._cleanup:
            if self._private:
                api = self._set_up()
                self.start()
            else:
                api = os.environ.get(
                    "SHUNTER_TEST_RABBITMQ_API", f"http://{urlsplit(self.url).hostname}:15672"
                )
            parts = urlsplit(self.url)
            login = unquote(parts.username or "guest"), unquote(parts.password or "guest")
            self.api = httpx.Client(base_url=f"{api}/api", auth=login, timeout=90, trust_env=False)
            self._cleanup.callback(self.api.close)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    @property
    def running(self):
        return self._node is not None

    @property
    def log(self):
        """A private node's, since its last start."""
        return self._folder / "output.log"

    def start(self):
        if self._node is not None or not self._private:
            return
        log = self.log
        with log.open("w") as output:
            self._node = subprocess.Popen(
                [program("rabbitmq-server")],
                env=self._environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def started():
            assert self._node.poll() is None, log.read_text()[-4000:]
            # The ports open earlier, when a cluster would still pass this node over.
            return "Server startup complete" in log.read_text() and all(map(listens, self._ports))

        eventually(started, timeout=240)

    def stop(self):
        self._end(signal.SIGTERM)

    def kill(self):
        time.sleep(max(self.saved_at - time.monotonic(), 0))
        self._end(signal.SIGKILL)

    def ctl(self, *arguments):
        """Run rabbitmqctl on this node."""
        self._require_private()
        command = [program("rabbitmqctl"), *arguments]
        return subprocess.run(
            command, env=self._environment, check=True, capture_output=True, text=True
        ).stdout

    @contextmanager
    def vhost(self):
        """The URL of a new, empty virtual host."""
        name = f"shunter-{uuid.uuid4().hex[:12]}"
        self.api.put(f"/vhosts/{name}", json={}).raise_for_status()
        try:
            yield urlsplit(self.url)._replace(path=f"/{name}").geturl()
        finally:
            self.start()
            self.api.delete(f"/vhosts/{name}")

    def _set_up(self):
        epmd_program, _ = program("epmd"), program("rabbitmq-server")
        amqp, http, distribution, epmd, tool = (free_port() for _ in range(5))
        self._ports = amqp, http
        self._epmd = epmd = self._joins._epmd if self._joins else epmd
        self._cookie = self._joins._cookie if self._joins else uuid.uuid4().hex
        self.name = f"shunter{amqp}@localhost"
        self.url = f"amqp://guest:guest@127.0.0.1:{amqp}/%2F"
        folder = self._folder = Path(tempfile.mkdtemp(prefix="shunter-rabbitmq-"))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        peers = PEERS.format(self._joins.name, self.name) if self._joins else ""
        (folder / "rabbitmq.conf").write_text(SETTINGS.format(amqp=amqp, http=http) + peers + self._settings)
        (folder / ".erlang.cookie").write_text(self._cookie)
        (folder / ".erlang.cookie").chmod(0o400)
        (folder / "plugins").write_text("[rabbitmq_management].")
        self._environment = {
            "PATH": f"{Path(epmd_program).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd),
            "ERL_FLAGS": f"{ERLANG_FLAGS} {self._flags}",
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(distribution),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(tool),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(tool),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "none"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "none.config"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
        }
        if not self._joins:
            # Started here, or Erlang would leave one behind as a daemon.
            mapper = subprocess.Popen([epmd_program], env=self._environment, stderr=subprocess.DEVNULL)
            self._cleanup.callback(mapper.wait)
            self._cleanup.callback(mapper.kill)
        self._cleanup.callback(self._end, signal.SIGKILL)
        eventually(lambda: listens(epmd))
        return f"http://127.0.0.1:{http}"

    def _require_private(self):
        if not self._private:
            pytest.skip("This test disturbs the node, so it needs a private one.")

    def _end(self, signal_number):
        self._require_private()
        if self._node is None:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._node.pid, signal_number)
        self._node.wait()
        eventually(lambda: not any(map(listens, self._ports)))
        self._node = None


class RabbitCluster:
    """Three private nodes. Each of `nodes` can be killed and started again, and `url` names them all."""

    def __enter__(self):
        settings = (
            "cluster_partition_handling = ignore\n"  # RabbitMQ's default. Stating it makes a node private.
        )
        with ExitStack() as stack:
            first = stack.enter_context(RabbitServer(settings, flags=CLUSTER_FLAGS))
            others = [RabbitServer(settings, first, CLUSTER_FLAGS) for _ in range(2)]
            with ThreadPoolExecutor(2) as pool:
                self.nodes = [first, *pool.map(stack.enter_context, others)]
            assert len(first.api.get("/nodes").json()) == 3
            self._cleanup = stack.pop_all()
        self.url = self.url_via(self.nodes)
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    @property
    def api(self):
        return self._running.api

    @property
    def _running(self):
        return next(node for node in self.nodes if node.running)

    def url_via(self, nodes, url="/%2F"):
        """A URL for the virtual host of `url` that names these nodes, in this order."""
        hosts = ",".join(f"127.0.0.1:{urlsplit(node.url).port}" for node in nodes)
        return f"amqp://guest:guest@{hosts}{urlsplit(url).path}"

    def leader(self, queue, url="/%2F"):
        """The node that leads a quorum queue, or is home to a classic one, in the virtual host of `url`."""
        name = f'rabbit_misc:r(<<"{unquote(urlsplit(url).path[1:])}">>, queue, <<"{queue}">>)'
        answer = self._running.ctl("eval", f"{{ok, Q}} = rabbit_amqqueue:lookup({name}), amqqueue:qnode(Q).")
        return next(node for node in self.nodes if node.name in answer)

    def start(self):
        """Start the nodes that are down. They start together, since one may wait for another."""
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(RabbitServer.start, self.nodes))

    @contextmanager
    def vhost(self):
        """The URL of a new, empty virtual host. All nodes run again afterwards."""
        with self.nodes[0].vhost() as url:
            try:
                yield self.url_via(self.nodes, url)
            finally:
                self.start()


@pytest.fixture(scope="session")
def rabbitmq_server():
    with RabbitServer() as server:
        yield server


@pytest.fixture
def rabbitmq_url(rabbitmq_server, monkeypatch):
    # Shunter waits until the broker has saved each new queue. Here only a test that kills it pays for that.
    def wait_in_kill():
        rabbitmq_server.saved_at = time.monotonic() + 1.2

    monkeypatch.setattr("shunter.brokers.rabbitmq.topology.wait_until_saved", wait_in_kill)
    with rabbitmq_server.vhost() as url:
        yield url
