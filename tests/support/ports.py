"""Ports for servers that bind them later, or again after a restart."""

import atexit
import random
import socket
from contextlib import suppress

# The kernel gives ports from 32768 up to outgoing connections and to listeners that ask for any.
_CANDIDATES = range(20000, 32000)
_claims = []


def free_port():
    """A UDP socket of the same number keeps other test processes from choosing it."""
    while True:
        port = random.SystemRandom().choice(_CANDIDATES)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError):
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claim)
            return port
        claim.close()


@atexit.register
def _let_go():
    for claim in _claims:
        claim.close()
