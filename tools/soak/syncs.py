"""Hears of each real `fsync` and `fdatasync` of an attempt, through the library that `syncs.c` builds."""

import contextlib
import socket
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path


def build(folder: Path) -> Path:
    """Compile the library, and return the path to put in `LD_PRELOAD`."""
    library = folder / "syncs.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return library


@contextlib.contextmanager
def hearing(on_sync: Callable[[int, int], None]) -> Iterator[dict[str, str]]:
    """Give the variables for an attempt. Each of its syncs waits until `on_sync(pid, descriptor)` has returned."""

    def serve() -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:  # The listener has been shut down.
                return
            with connection:
                if message := connection.recv(32):
                    on_sync(*map(int, message.split()))

    name = f"soak-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield {"SOAK_SYNCS": name}
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
