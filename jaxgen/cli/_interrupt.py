"""Makes Ctrl-C end the process at once."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

from jaxgen.cli._output import WRITING

INTERRUPTED = 130
_PATIENCE = 1.0  # Seconds to wait for a write to finish. A write to a full pipe can block for ever.


@contextlib.contextmanager
def exit_on_interrupt(*, spare_first: bool = False) -> Iterator[threading.Event]:
    """On Ctrl-C, a watcher thread ends the process once the current write is done.

    With `spare_first`, the first Ctrl-C only sets the event that this yields, and the second exits.

    `KeyboardInterrupt` would wait for XLA to finish compiling or to leave its loop, which can take minutes, and is
    lost when it is raised inside one of JAX's garbage-collection callbacks.
    """
    interrupted = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_watch, args=(receiver, interrupted, spare_first), daemon=True).start()
    wakeup = signal.set_wakeup_fd(sender.fileno())
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.set_wakeup_fd(wakeup)
        sender.close()


def _watch(receiver: socket.socket, interrupted: threading.Event, spare_first: bool) -> None:
    with receiver:
        while signals := receiver.recv(1):
            if signals[0] != signal.SIGINT:
                continue
            if spare_first and not interrupted.is_set():
                interrupted.set()
            else:
                WRITING.acquire(timeout=_PATIENCE)
                if sys.stderr.isatty():
                    os.write(sys.stderr.fileno(), b"\n")
                os._exit(INTERRUPTED)
