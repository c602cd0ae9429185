"""The way from the CLI, through the gateway, to the provider."""

import asyncio
import contextlib
import json
import os
import signal
import ssl
import subprocess
import sys
from urllib.parse import urlsplit

import claude_agent_sdk as sdk
import httpx2
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.testing._suite.base import echo, once

NO_RETRIES = {"CLAUDE_CODE_MAX_RETRIES": "0"}


@contextlib.asynccontextmanager
async def relay(url, *, tls=None, on_connect=None):
    """A server that passes bytes on to `url`. With `on_connect`, it is a proxy that tells it each CONNECT line."""

    async def pump(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def serve(reader, writer):
        if on_connect:
            on_connect((await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[0])
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture
def authority(world):
    """A server's TLS context, and the file of the authority that vouches for it."""
    made, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    made.issue_cert("127.0.0.1").configure_cert(context)
    made.cert_pem.write_to_path(world.folder / "ca.pem")
    return context, str(world.folder / "ca.pem")


async def test_provider_behind_tls_and_a_proxy(world, authority):
    tunnels, (tls, certificate) = [], authority
    async with relay(world.provider.url, tls=tls) as secure, relay(secure, on_connect=tunnels.append) as proxy:
        env = {"ANTHROPIC_BASE_URL": secure, "NODE_EXTRA_CA_CERTS": certificate, "HTTPS_PROXY": proxy, **NO_RETRIES}
        await world.crash(4, world.run(env=env, run_id="proxied"))
        await world.run(env=env, run_id="proxied")
    assert (len(world.provider.answered), len(world.ran)) == (5, 4)
    assert set(tunnels) == {f"CONNECT {urlsplit(secure).netloc} HTTP/1.1"}


async def test_untrusted_certificate_gets_no_request(world, authority):
    async with relay(world.provider.url, tls=authority[0]) as secure:
        with pytest.raises(sdk.ResultError, match="set NODE_EXTRA_CA_CERTS"):
            await world.run(env={"ANTHROPIC_BASE_URL": secure, **NO_RETRIES}, run_id="untrusted")
    assert world.provider.exchanges == []


async def test_base_url_in_project_settings_is_used_and_recorded(world):
    (settings := world.folder / ".claude/settings.json").parent.mkdir()
    settings.write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": os.environ.pop("ANTHROPIC_BASE_URL")}}))
    world.script = echo
    keywords = {"cwd": world.folder, "setting_sources": ["project"], "run_id": "settings"}
    assert (await world.run(**keywords)).output == (await world.run(**keywords)).output
    assert len(world.provider.exchanges) == 1


async def test_gateway_serves_only_its_own_prefix(world):
    statuses = []

    async def probe(event, *_):
        url = urlsplit(event["tool_response"]["stdout"].strip())
        async with httpx2.AsyncClient(base_url=f"http://{url.netloc}") as client:
            for prefix in ("", "/guess", url.path):
                statuses.append((await client.post(f"{prefix}/v1/messages/count_tokens", json={})).status_code)
        return {}

    world.script = once("Bash", {"command": "printenv ANTHROPIC_BASE_URL"})
    await world.run(allowed_tools=["Bash"], hooks={"PostToolUse": [sdk.HookMatcher(hooks=[probe])]}, run_id="prefix")
    assert statuses == [404, 404, 200]


async def test_base_url_that_is_no_url_is_named(world):
    with pytest.raises(ConfigError, match="ANTHROPIC_BASE_URL is not an http or https URL"):
        await world.run(env={"ANTHROPIC_BASE_URL": "localhost"}, run_id="typo")


async def test_cli_does_not_outlive_a_killed_run(world):
    pid_file = world.folder / "pid"
    world.script = once("Bash", {"command": f"echo $PPID > {pid_file}.new; mv {pid_file}.new {pid_file}; sleep 100"})
    program = "from flyteplugins.agents.claude import *; run_agent_sync('Go.', allowed_tools=['Bash'], run_id='orphan')"
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", program, cwd=world.folder)
    await asyncio.to_thread(world.wait_until, pid_file.exists)

    def cli_lives():
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid_file.read_text().strip()], capture_output=True).stdout
        return state.strip()[:1] not in (b"", b"Z")

    assert cli_lives()
    child.send_signal(signal.SIGKILL)
    await child.wait()
    await asyncio.to_thread(world.wait_until, lambda: not cli_lives())
    assert len(world.provider.exchanges) == 1


def frames(events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def inserted(text):
    return lambda events: frames(events[:2]) + text + frames(events[2:])


DIALECTS = {
    "done frame": lambda events: frames(events) + "event: data\ndata: [DONE]\n\n",
    "unnamed done frame": lambda events: frames(events) + "data: [DONE]\n\n",
    "comment": inserted(": keep-alive\n\n"),
    "unknown events": inserted('event: quota\ndata: plenty\n\nevent: quota\ndata: {"type": "error"}\n\n'),
    "empty ping": inserted("event: ping\ndata: \n\n"),
    "crlf": lambda events: frames(events).replace("\n", "\r\n"),
    "byte order mark": lambda events: "\ufeff" + frames(events),
    "no event names": lambda events: "".join(f"data: {json.dumps(event)}\n\n" for event in events),
    "trailing junk": lambda events: frames(events) + "event: error\ndata: {}\n\n\0 junk",
    "no message_stop": lambda events: frames(events[:-1]),
    "no last blank line": lambda events: frames(events[:-1]).rstrip(),
    "null fields": lambda events: frames({"delta": None, "content_block": None, **event} for event in events),
    "counts from one": lambda events: frames(e | {"index": e["index"] + 1} if "index" in e else e for e in events),
    "text/plain": frames,
}


@pytest.mark.parametrize(
    "dialect", [pytest.param(name, marks=() if name == "done frame" else pytest.mark.exhaustive) for name in DIALECTS]
)
async def test_stream_that_the_cli_accepts_is_paid_for_once(world, dialect):
    async def translate(request):
        async with httpx2.AsyncClient(base_url=world.provider.url) as client:
            reply = await client.post(request.path, json=await request.json(), headers={"x-api-key": "dummy"})
        events = [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data:")]
        media_type = "text/plain" if dialect == "text/plain" else "text/event-stream"
        return web.Response(text=DIALECTS[dialect](events), content_type=media_type)

    world.script = once("lookup", {"order": "7"})
    async with RawTestServer(translate) as endpoint:
        result = await world.run(env={"ANTHROPIC_BASE_URL": str(endpoint.make_url("")), **NO_RETRIES}, run_id="dialect")
    assert (result.output, world.ran) == (world.provider.answered[-1].reply.text, ["lookup"])
    assert [exchange.conversation.streamed for exchange in world.provider.exchanges] == [True, True]
