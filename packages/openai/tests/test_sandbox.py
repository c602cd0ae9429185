import asyncio
import re
from pathlib import Path

import agents
import pytest
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Filesystem, Memory, Shell
from agents.sandbox.entries import Dir, File
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.testing import Call
from flyteplugins.agents.core.testing._suite.base import in_turns
from flyteplugins.agents.openai import Runner

PATCH = "*** Begin Patch\n*** Add File: new.txt\n+patched\n*** End Patch"


def command(text):
    return Call("exec_command", {"cmd": text, "login": False})


SCRIPT = in_turns(
    [command("echo more >> log.txt")], [Call("apply_patch", PATCH)], [command("pwd; cat log.txt new.txt")]
)


def manifest(**options):
    return Manifest(entries={"log.txt": File(content=b"start\n")}, **options)


def coder(world, *more, **shell):
    capabilities = [Shell(**shell), Filesystem(), *more]
    return SandboxAgent(
        "coder", model=world.driver.model("gpt-5"), default_manifest=manifest(), capabilities=capabilities
    )


def config(**options):
    return agents.RunConfig(sandbox=SandboxRunConfig(**options or {"client": UnixLocalSandboxClient()}))


def workspace_seen_last(world):
    """The workspace's path, after checking that the last command found each change in it once."""
    path, *lines = world.last.results[-1].text.partition("Output:\n")[2].split()
    assert lines == ["start", "more", "patched"]
    return Path(path)


async def test_temporary_workspace_comes_back_at_the_same_path(world, through, method):
    world.script = SCRIPT
    await world.crash(2, through(method, coder(world), "Hi.", run_config=config(), run_id="r"))
    for _ in range(2):
        await through(method, coder(world), "Hi.", run_config=config(), run_id="r", on_drift="raise")
    assert (workspace_seen_last(world).exists(), len(world.provider.answered)) == (False, 4)


async def test_callers_own_session_gets_the_files(world):
    async def program():
        client = UnixLocalSandboxClient()
        session = await client.create(manifest=manifest())
        try:
            async with session:
                await Runner.run(coder(world), "Hi.", run_config=config(session=session), run_id="r")
                return (await session.read(Path("log.txt"))).read()
        finally:
            await client.delete(session)

    world.script = SCRIPT
    await world.crash(2, program())
    assert [await program() for _ in range(2)] == [b"start\nmore\n"] * 2
    assert (workspace_seen_last(world).exists(), len(world.provider.answered)) == (False, 4)


@pytest.mark.exhaustive
async def test_workspace_outlasts_a_handoff_and_a_pause(world):
    def flag(tools):
        async def reads(context, args, call_id):
            return "cat" in args["cmd"]

        tools.exec_command.needs_approval = reads

    async def program():
        triage = world.driver.agent("triage", handoffs=[coder(world, configure_tools=flag)])
        paused = await Runner.run(triage, "Hi.", run_config=config(), run_id="r")
        (state := paused.to_state()).approve(*paused.interruptions)
        await Runner.run(triage, state, run_config=config(), run_id="r")

    turns = [Call("transfer_to_coder")], [command("echo more >> log.txt")], [Call("apply_patch", PATCH)]
    world.script = in_turns(*turns, [command("pwd; cat log.txt new.txt")])
    await world.crash(3, program())
    await program()
    await program()
    assert (workspace_seen_last(world).exists(), len(world.provider.answered)) == (False, 5)


@pytest.mark.exhaustive
async def test_agent_tool_may_have_a_sandbox(world):
    def run():
        tool = coder(world).as_tool("code", "Code.", run_config=config())
        return Runner.run(world.driver.agent("front", tools=[tool]), "Hi.", run_id="r")

    outer = in_turns([Call("code", {"input": "Go."})])
    world.script = lambda asked: outer(asked) if "code" in asked.tools else SCRIPT(asked)
    await world.crash(3, run())
    # The SDK does not await a call that it cancels, so the sub-agent holds its folder longer than after a kill.
    workspace = Path(re.search(r"/[^\s`]*flyte-agents-sandbox-\w+", str(world.provider.answered[-1].body))[0])
    await asyncio.to_thread(world.wait_until, lambda: not workspace.exists())
    await run()
    assert re.search(r"start\s+more\s+patched", world.provider.answered[-2].conversation.results[-1].text)
    assert len(world.provider.answered) == 6


@pytest.mark.exhaustive
async def test_runs_share_a_session_in_their_own_folders(world):
    async def program():
        client = UnixLocalSandboxClient()
        session = await client.create(
            manifest=Manifest(entries={name: Dir(children=manifest().entries) for name in "ab"})
        )
        try:
            async with session:
                configs = {name: config(session=session, cwd=name) for name in "ab"}
                await asyncio.gather(
                    *(Runner.run(coder(world), name, run_config=configs[name], run_id=name) for name in "ab")
                )
                return [(await session.read(Path(name, "log.txt"))).read() for name in "ab"]
        finally:
            await client.delete(session)

    world.script = SCRIPT
    assert [await program() for _ in range(2)] == [[b"start\nmore\n"] * 2] * 2
    assert len(world.provider.answered) == 8


async def test_what_cannot_be_recorded_is_refused(world):
    remote = type("Remote", (UnixLocalSandboxClient,), {"backend_id": "docker"})()
    with pytest.raises(ConfigError, match=r"docker sandbox.*UnixLocalSandboxClient"):
        await Runner.run(coder(world), "Hi.", run_config=config(client=remote), run_id="remote")
    with pytest.raises(ConfigError, match=r"memory generation.*generate=None"):
        await Runner.run(coder(world, Memory()), "Hi.", run_config=config(), run_id="memory")
    with pytest.raises(ConfigError, match="outside the run's folder"):
        await Runner.run(coder(world), "Hi.", run_config=config(), run_id="elsewhere", folder=world.folder / "other")
    assert world.provider.exchanges == []


@pytest.mark.exhaustive
async def test_retry_waits_until_a_cancelled_agent_tool_has_closed_its_sandbox(world, caplog):
    class SlowToDelete(UnixLocalSandboxClient):
        async def delete(self, session):
            while "is waiting for" not in caplog.text and not retried.done():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            return await super().delete(session)

    class CancelsAfterTheCommand(agents.RunHooks):
        async def on_tool_end(self, *args):
            first.cancel()
            await asyncio.Future()

    def run(hooks):
        tool = coder(world).as_tool("code", "Code.", run_config=config(client=SlowToDelete()), hooks=hooks)
        return Runner.run(world.driver.agent("front", tools=[tool]), "Hi.", run_id="r")

    outer, retried = in_turns([Call("code", {"input": "Go."})]), asyncio.Future()
    world.script = lambda asked: outer(asked) if "code" in asked.tools else SCRIPT(asked)
    first = asyncio.ensure_future(run(CancelsAfterTheCommand()))
    await asyncio.wait([first])
    assert first.cancelled()
    try:
        await run(None)
    finally:
        retried.set_result(None)
    assert re.search(r"start\s+more\s+patched", world.provider.answered[-2].conversation.results[-1].text)
    assert len(world.provider.answered) == 6
