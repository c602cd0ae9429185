"""The journal against an S3 server that misbehaves."""

import http.server
import itertools
import os
import re
import socket
import struct
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
from flyte.storage import S3

from flyteplugins.agents.core import JournalError, Runs, read_memory
from flyteplugins.agents.core._journal import bucket, bucket_cloud, objects
from flyteplugins.agents.core.adapter import Tool

MODIFIED = "<LastModified>2026-01-01T00:00:00Z</LastModified>"


class Handler(http.server.BaseHTTPRequestHandler):
    """Enough of S3 for the journal. `server.fault(method)` says what goes wrong with a request, if anything."""

    def serve(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        with self.server.lock:
            fault = self.server.fault(self.command)
            status, body = (
                (fault, b"") if isinstance(fault, int) else (0, b"") if fault == "reset" else self.act(content)
            )
        if isinstance(fault, str):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
            return
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.send_header("etag", '"x"')
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = serve  # noqa: N815

    def act(self, content):
        url, stored = urlsplit(self.path), self.server.stored
        key = url.path.lstrip("/").partition("/")[2]
        if self.command == "PUT":
            if self.server.conditional and "if-none-match" in self.headers and key in stored:
                return 412, b""
            stored[key] = content
        elif self.command == "DELETE":
            stored.pop(key, None)
        elif self.command == "POST":  # How obstore deletes.
            (key,) = re.findall("<Key>(.*?)</Key>", content.decode())
            stored.pop(key, None)
            return 200, f"<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>".encode()
        elif prefix := parse_qs(url.query).get("prefix"):
            keys = sorted(key for key in stored if key.startswith(prefix[0]))
            items = "".join(f"<Contents><Key>{key}</Key><Size>1</Size>{MODIFIED}</Contents>" for key in keys)
            return 200, f"<ListBucketResult>{items}</ListBucketResult>".encode()
        else:
            return (200, stored[key]) if key in stored else (404, b"")
        return 200, b""

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(bucket_cloud, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(bucket, "CONFLICT_PAUSES", (0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.stored, server.conditional, server.fault, server.lock = {}, True, lambda _: None, threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url = os.environ["FLYTE_AGENTS_STORE"] = f"s3://bucket-{os.urandom(4).hex()}/prefix"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        storage = S3(endpoint=endpoint, access_key_id="dummy", secret_access_key="dummy", retries=0)
        monkeypatch.setattr(S3, "auto", lambda: storage)
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", ["reset", "reply lost", 409])
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
async def test_one_bad_request_fails_no_attempt_and_repeats_nothing(server, call_tool, fault, stride):
    refunds = []

    def refund():
        refunds.append(number)
        return "refunded"

    def fail_one(method):
        if (fault != 409 or method == "PUT") and next(requests) == number:
            failed.append(method)
            return fault
        return None

    server.fault = fail_one
    for number in itertools.count(0, stride):
        requests, failed = itertools.count(), []
        for _ in range(2):
            await call_tool(Tool(refund, retry_safe=False), run_id=f"r{number}", memory_key=f"k{number}")
        assert refunds.count(number) == 1
        if not failed:
            break
        assert len(await read_memory(f"k{number}")) == 1
    assert number >= 14


async def test_server_needs_no_bulk_delete(server, call_tool):
    await call_tool(os.getpid, run_id="r")
    assert not [key for key in server.stored if "/unfinished/" in key]
    await Runs().delete("r")
    assert list(server.stored) == ["prefix/format"]


async def test_store_that_ignores_conditions_is_refused(server, call_tool):
    server.conditional = False
    with pytest.raises(JournalError, match="ignores conditional writes"):
        await call_tool(os.getpid, run_id="r")


@pytest.mark.parametrize(("fault", "cause", "tries"), [(403, "403", 1), (404, "404", 1), ("reset", "error sending", 3)])
async def test_store_that_is_down_or_refuses_fails_the_attempt(server, call_tool, fault, cause, tries):
    requests = []
    server.fault = lambda method: requests.append(method) or fault
    for work in (lambda: call_tool(os.getpid, run_id="r"), lambda: read_memory("ann")):
        requests.clear()
        with pytest.raises(JournalError, match=f"{server.url}/.*{cause}"):
            await work()
    assert len(requests) == tries
    assert not objects._live()


async def test_erasure_replaces_the_objects_that_hold_a_copy(server, desk):
    await desk().run.aio("swordfish", run_id="ann", memory_key="team", labels={"customer": "ann"})
    await desk().run.aio("Hi.", run_id="bob", memory_key="team")
    fork = await Runs().fork("bob", 1)
    assert (await Runs().erase(labels={"customer": "ann"})).edited_runs == [fork.id]
    assert [key for key, content in server.stored.items() if b"swordfish" in content] == []
    assert [exchange["run"] for exchange in await read_memory("team")] == ["bob"]
