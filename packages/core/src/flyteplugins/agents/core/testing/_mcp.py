"""A real MCP server for an agent under test, with the tools `ship` and `track`."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from . import _ledger


@dataclass(frozen=True, kw_only=True)
class McpServer:
    """How to reach a server: over streamable HTTP if it has a `url`, and otherwise by starting `command`."""

    command: str = ""
    args: list[str] = field(default_factory=list)
    url: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)


def over_stdio(folder: Path) -> McpServer:
    # Without -P, the script's neighbours could shadow the modules that it imports.
    script = str(Path(__file__).with_name("_mcp_server.py"))
    return McpServer(command=sys.executable, args=["-P", script, os.environ[_ledger.ADDRESS], str(folder)])


@contextlib.contextmanager
def over_http(folder: Path) -> Iterator[McpServer]:
    import uvicorn

    from . import _mcp_server

    app = _mcp_server.make(int(os.environ[_ledger.ADDRESS]), folder).streamable_http_app()
    config = uvicorn.Config(
        _mcp_server.noting_tokens(app, folder), log_config=None, ws="none", timeout_graceful_shutdown=0
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield McpServer(url=f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
        finally:
            server.should_exit = True
            thread.join(10)


def seen(folder: Path) -> list[str]:
    """Each "start" and "list" that the server has had and, over HTTP, each request's `Authorization`."""
    return (folder / "log").read_text().splitlines()
