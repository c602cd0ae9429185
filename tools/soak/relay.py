"""The program behind an MCP server over stdio. It passes both streams to the harness, which has the real server.

Run it as `relay.py PORT ATTEMPT`. A process that imported the MCP library would take longer to start than an attempt.
"""

import contextlib
import os
import select
import socket
import sys


def relay(port: int, attempt: str) -> None:
    with socket.create_connection(("127.0.0.1", port)) as harness, contextlib.suppress(ConnectionError):
        harness.sendall(f"{attempt}\n".encode())
        while True:
            ready, *_ = select.select([0, harness.fileno()], [], [])[0]
            if not (content := os.read(ready, 65_536)):
                return
            if ready == 0:
                harness.sendall(content)
            else:
                sys.stdout.buffer.write(content)
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    relay(int(sys.argv[1]), sys.argv[2])
