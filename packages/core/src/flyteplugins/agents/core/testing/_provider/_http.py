"""An HTTP/1.1 server on loopback that starts and stops at once, and can break an answer off."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


class Request(BaseHTTPRequestHandler):
    """The current request of a connection, and the ways to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"
    body: bytes

    def handle(self) -> None:
        # Tests kill their clients.
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        self.body = self._read_body()
        self.server.respond(self)

    do_GET = do_HEAD = do_PUT = do_DELETE = do_POST  # noqa: N815 - the base class looks these names up

    def log_message(self, format: str, *args: object) -> None:
        pass

    def send(self, status: int, body: bytes, *, cut: bool = False) -> None:
        """Answer with JSON in one write."""
        headers = ["content-type: application/json", f"content-length: {len(body)}"]
        if status >= 400:
            headers.append("x-should-retry: false")
        if cut:
            body = body[: len(body) // 2]
            self.hang_up()
        self.wfile.write(self._head(status, *headers) + (b"" if self.command == "HEAD" else body))

    def start_stream(self) -> None:
        self.wfile.write(self._head(200, "content-type: text/event-stream", "transfer-encoding: chunked"))

    def send_chunks(self, *chunks: bytes) -> None:
        """Send part of a stream. An empty chunk ends it."""
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks))

    def hang_up(self) -> None:
        """Close the connection once the handler returns."""
        self.close_connection = True

    def require_client(self) -> None:
        """Raise `ConnectionError` if the client has gone, which a write would not notice."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(0) and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionResetError

    def _head(self, status: int, *headers: str) -> bytes:
        reason = self.responses.get(status, ("Error",))[0]
        return "\r\n".join([f"HTTP/1.1 {status} {reason}", *headers, "", ""]).encode()

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return self._read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0].strip() or b"0", 16):
            chunks.append(self._read(size))
            self._read(2)
        self._read(2)
        return b"".join(chunks)

    def _read(self, size: int) -> bytes:
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionResetError
        return data


# Not `HTTPServer`, which looks up the host's name when it starts, nor `serve_forever`, which polls to learn of a stop.
class Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, respond: Callable[[Request], None]) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.respond = respond
        self.port: int = self.socket.getsockname()[1]
        self._stopping = False
        self._connections: list[socket.socket] = []
        self._thread = threading.Thread(target=self._accept, name="scripted-provider", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Close the port and every connection. A thread that is blocked in a script is not waited for."""
        self._stopping = True
        with socket.socket() as wake:
            wake.connect(("127.0.0.1", self.port))
            self._thread.join()
        self.server_close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while not self._stopping:
            with suppress(ConnectionAbortedError):
                connection, address = self.socket.accept()
                self._connections.append(connection)
                self.process_request(connection, address)
