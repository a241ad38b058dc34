"""`python -m tests.faults.child ROLE` is one process under test. $ROUND names the round's folder."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from tests.faults import clocks
from tests.faults.plan import ROLES


def end_with_the_harness():
    os.read(0, 1)
    os._exit(1)


def main(folder, role):
    offsets, own, real_time = clocks.offsets(folder), ROLES.index(role), time.time
    time.time = lambda: real_time() + offsets[own]
    threading.Thread(target=end_with_the_harness, daemon=True).start()
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(format=f"%(asctime)s {role} %(process)d %(message)s")
    logging.getLogger("shunter").setLevel(logging.INFO)
    logging.getLogger("pika").propagate = False

    from tests.faults.service import Service  # Only now, since Shunter keeps references to `time.time`.

    getattr(Service(folder, role), role.partition("-")[0])()


if __name__ == "__main__":
    main(Path(os.environ["ROUND"]), sys.argv[1])
