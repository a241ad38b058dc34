"""pika, set up from a URL, and mended where it would lose or reorder a message.

All that relies on pika's private names is in this file.
"""

from __future__ import annotations

import logging
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import pika
from pika.adapters.select_connection import IOLoop
from pika.adapters.utils.connection_workflow import AMQPConnectionWorkflowFailed, AMQPConnectorPhaseErrorBase
from pika.channel import Channel
from pika.exceptions import AMQPError, IncompatibleProtocolError
from pika.spec import Basic

from shunter.errors import ConfigError

HEARTBEAT = 15
LARGEST_MESSAGE = 512 * 1024 * 1024  # No broker can be set to take more.
UNREADABLE = "shunter-unreadable"  # The only header of a message whose own could not be decoded.
THREAD = "shunter-amqp"

# pika logs seven errors for each failed connect, which we report once. The user's own connections keep theirs.
for _name in [name for name in logging.root.manager.loggerDict if name.startswith("pika.")]:
    logging.getLogger(_name).addFilter(lambda it: it.levelno < logging.WARNING or it.threadName != THREAD)


def explain(error: BaseException) -> str:
    """Why a connection ended, without pika's wrappings."""
    if error.args and isinstance(error.args[0], AMQPConnectionWorkflowFailed):
        error = error.args[0]
    if isinstance(error, AMQPConnectionWorkflowFailed):
        error = error.exceptions[-1]
    if isinstance(error, AMQPConnectorPhaseErrorBase):
        error = error.exception
    if isinstance(error, IncompatibleProtocolError):
        # That is pika's guess at any hang-up before the greeting, as by a proxy whose broker is down.
        return "it hung up. It is down, or that port does not speak AMQP."
    if isinstance(error, ConnectionRefusedError):
        return "it refused the connection. It is down, or listens on another port."
    return repr(error)


def parameters(url: str) -> list[pika.URLParameters]:
    """One set for each host that the URL names."""
    found = re.fullmatch(r"([^/]*//(?:[^/?#]*@)?)([^/?#]*)(.*)", url, re.DOTALL)
    start, hosts, end = found.groups() if found else ("", url, "")
    if "," in hosts and "" in hosts.split(","):
        raise ConfigError("The RabbitMQ URL has a comma with no host beside it. Write HOST:PORT,HOST:PORT.")
    return [_parameters(start + host.strip() + end) for host in hosts.split(",")]


def _parameters(url: str) -> pika.URLParameters:
    try:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query))
        files = {name: options.pop(name) for name in ("cacertfile", "certfile", "keyfile") if name in options}
        result = pika.URLParameters(parts._replace(query=urlencode(options)).geturl())
    except (ValueError, TypeError, SyntaxError, OSError):
        # The driver's own words may quote the password.
        raise ConfigError(
            "The RabbitMQ URL cannot be read. Write amqp://USER:PASSWORD@HOST:PORT/VHOST, with any of "
            '":/?#@" in a password percent-encoded, and check the names of the options after "?".'
        ) from None
    if files:
        if parts.scheme != "amqps":
            raise ConfigError('The RabbitMQ URL names certificates, so it must start with "amqps://".')
        try:
            context = ssl.create_default_context(cafile=files.get("cacertfile"))
            if "certfile" in files:
                context.load_cert_chain(files["certfile"], files.get("keyfile"), password="")
        except OSError as error:
            raise ConfigError(f"Cannot load {' or '.join(files.values())}: {error}") from error
        result.ssl_options = pika.SSLOptions(context)
    if "heartbeat" not in options:
        result.heartbeat = HEARTBEAT
    result.max_inbound_message_body_size = LARGEST_MESSAGE
    result.client_properties = {"connection_name": "shunter", **(result.client_properties or {})}
    return result


class DriverChannel(Channel):
    on_message: Callable[[Any, pika.BasicProperties, bytes], None]

    def subscribe(self, queue: str, done: Callable[[Any], None]) -> str:
        """Start a consumer whose messages go to `on_message`."""
        return self.basic_consume(queue, lambda *_: None, callback=done)

    def leave(self) -> None:
        # pika cancels first. A single active consumer's successor would then be sent the next
        # message before the one that we hold is back at the front.
        self._consumers.clear()
        self.close()

    def _on_deliver(self, method_frame: Any, header_frame: Any, body: bytes) -> None:
        # pika drops a message that arrives after its consumer's cancellation, and our next
        # acknowledgement would cover it. It also rejects one whose headers nest too deeply.
        if header_frame.decode_error:
            _mark_unreadable(header_frame)
        if self.is_open:
            self.on_message(method_frame.method, header_frame.properties, body)

    def _on_getok(self, method_frame: Any, header_frame: Any, body: bytes) -> None:
        if header_frame.decode_error:
            _mark_unreadable(header_frame)
        super()._on_getok(method_frame, header_frame, body)


def _mark_unreadable(header_frame: Any) -> None:
    header_frame.properties.headers = {UNREADABLE: str(header_frame.decode_error)}
    header_frame.decode_error = None


class DriverConnection(pika.SelectConnection):
    def open_channel(self, done: Callable[[Any], None]) -> DriverChannel:
        channel = self.channel(on_open_callback=done)
        assert isinstance(channel, DriverChannel)
        return channel

    def abort(self, loop: IOLoop) -> None:
        """Free the socket without a word to the broker. Call it once `loop` has stopped."""
        if not self.is_closed:
            with suppress(AMQPError):
                self._terminate_stream(AMQPError("Given up."))
            loop.call_later(0, loop.stop)
            loop.start()

    def _has_pending_callbacks(self, value: Any) -> int | None:
        # A delivery never has any, and looking costs a tenth of receiving it.
        return None if type(value.method) is Basic.Deliver else super()._has_pending_callbacks(value)

    def _create_channel(self, channel_number: int, on_open_callback: Any) -> Channel:
        return DriverChannel(self, channel_number, on_open_callback)
