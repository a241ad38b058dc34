import email
import email.policy
import json
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from shunter import App
from tests.support import ports


@pytest.fixture
def free_port():
    return ports.free_port()


@pytest.fixture
def system(sqlite_url):
    """`system(alerts=…)` is an App in which a router sends all of "in" to "kfz". Each call is another process's."""
    apps = []

    def make(broker=sqlite_url, kfz=None, rules=({"name": "all", "to": "kfz"},), **keys):
        routers = {"r": {"from": "in", "rules": list(rules)}} if rules else {}
        channels = {"in": {}, "kfz": kfz or {}, "glas": {}}
        apps.append(App(broker=broker, channels=channels, routers=routers, accept_retention=True, **keys))
        return apps[-1]

    yield make
    for app in apps:
        app.close()


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.called.set()
        server.open.wait()
        if server.status == 200:
            server.posts.append(json.loads(body))
        self.send_response(server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/geheim?sig=geheim"
        server.posts, server.status = [], 200
        server.called, server.open = threading.Event(), threading.Event()
        server.open.set()
        server.news = lambda: [[(it["state"], it["kind"]) for it in post["alerts"]] for post in server.posts]
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.open.set()
        server.shutdown()


class Mailbox(list):
    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("gone@"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@pytest.fixture
def mail_server(free_port):
    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=login.password == b"geheim@1", handled=False)

    def start(scheme, **options):
        box = Mailbox()
        box.url = f"{scheme}://shunter:geheim%401@127.0.0.1:{free_port}"
        options |= {"authenticator": check, "auth_require_tls": False, "ready_timeout": 60}
        server = Controller(box, hostname="127.0.0.1", port=free_port, **options)
        server.start()
        stack.callback(server.stop)
        return box

    with ExitStack() as stack:
        yield start


@pytest.fixture
def mailbox(mail_server):
    return mail_server("smtp")


@pytest.fixture
def certificate(tmp_path):
    """One file with the key and the certificate, for 127.0.0.1."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    )
    file = tmp_path / "mail.pem"
    file.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return file
