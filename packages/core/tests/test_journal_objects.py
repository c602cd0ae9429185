"""What the journal on an object store promises beyond the contract."""

import asyncio
import contextlib
import http.server
import os
import socket
import threading
from unittest import mock

import obstore
import pytest
from flyte.storage import S3

from flyteplugins.agents.core import JournalError, RunConflictError, read_memory
from flyteplugins.agents.core._journal import objects
from flyteplugins.agents.core._journal.bucket import Bucket
from flyteplugins.agents.core._journal.object_log import ClusterTask
from flyteplugins.agents.core._journal.objects import ObjectJournal
from flyteplugins.agents.core._records.entries import Value
from flyteplugins.agents.core._records.paths import ROOT


def entry(value):
    return Value(path=ROOT.child(str(value)[:20]), value=value)


@pytest.fixture
def worker(object_store):
    """Opens the run as another process would."""

    @contextlib.asynccontextmanager
    async def opened(attempt=0, holder="run/a0"):
        journal = ObjectJournal(Bucket(object_store), ClusterTask(holder, attempt))
        journal.location = object()
        async with journal.open("order-42", "origin") as log:
            yield log

    return opened


async def values(worker):
    async with worker(holder="reader") as log:
        return [item.value for item in log.state.results()]


async def test_newest_attempt_takes_over_and_the_older_fails_at_its_next_write(worker):
    async with worker(0) as old:
        await old.append(entry("old"))
        async with worker(1) as new:
            for _ in range(2):
                with pytest.raises(RunConflictError, match="taken over"):
                    await old.append(entry("late"))
            await new.append(entry("new"))
    with pytest.raises(RunConflictError, match="taken over"):
        async with worker(0):
            pass
    assert await values(worker) == ["old", "new"]


async def test_racing_workers_never_both_win_a_step(worker):
    won = []

    async def race(_):
        with contextlib.suppress(RunConflictError):
            async with worker() as log:
                for step in range(log.state.length, 12):
                    await log.append(entry(step))
                    won.append(step)

    await asyncio.gather(*map(race, "abcdef"))
    assert sorted(won) == await values(worker) == list(range(12))


async def test_resume_lists_once(worker):
    async with worker() as log:
        for number in range(40):
            await log.append(entry(number))
    with mock.patch.object(obstore, "list", wraps=obstore.list) as listing:
        assert await values(worker) == list(range(40))
    assert listing.call_count == 1


async def test_write_whose_reply_was_lost_counts_once(worker):
    put = obstore.put_async

    async def twice(*arguments, **options):
        await put(*arguments, **options)
        return await put(*arguments, **options)

    async with worker() as log:
        with mock.patch.object(obstore, "put_async", twice):
            await log.append(entry("once"))
        await log.append(entry("next"))
    assert await values(worker) == ["once", "next"]


async def test_store_that_ignores_conditions_is_refused(worker):
    put = obstore.put_async
    with (
        mock.patch.object(obstore, "put_async", lambda *arguments, mode: put(*arguments)),
        pytest.raises(JournalError, match="ignores conditional writes"),
    ):
        await values(worker)


@pytest.mark.parametrize("name", ["000000002", "blob"])
@pytest.mark.parametrize("harm", ["removed", "altered"])
async def test_damage_is_never_read_as_less_work(worker, object_store, name, harm):
    async with worker() as log:
        await log.append(entry(os.urandom(50_000).hex()))
        await log.append(entry("last"))
    bucket = Bucket(object_store)
    (path,) = [path for path in await bucket.names("runs") if f"/{name}" in path]
    content = (await bucket.read("runs", [path]))[path]
    await bucket.delete("runs", [path])
    if harm == "altered":
        await bucket.create(f"runs/{path}", content[:-9] + b"0" * 9)
    with pytest.raises(JournalError, match=f"{object_store}/runs/.* is damaged"):
        await values(worker)


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(self.server.status)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("status", "cause"), [(403, "403"), (404, "404"), (None, "error sending request")])
async def test_store_that_is_down_or_refuses_fails_the_attempt(call_tool, monkeypatch, status, cause):
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server.status, port = status, server.server_port if status else closed.getsockname()[1]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        os.environ["FLYTE_AGENTS_STORE"] = f"s3://bucket-{port}/prefix"
        storage = S3(endpoint=f"http://127.0.0.1:{port}", access_key_id="dummy", secret_access_key="dummy", retries=0)
        monkeypatch.setattr(S3, "auto", lambda: storage)
        for work in (lambda: call_tool(os.getpid, run_id="r"), lambda: read_memory("ann")):
            with pytest.raises(JournalError, match=f"s3://bucket-{port}/prefix/.*{cause}"):
                await work()
        server.shutdown()
    assert not objects._live
