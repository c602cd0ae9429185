"""The SDK's own sessions get each item once, whichever attempt comes to it."""

import json
import re
import shutil
import uuid
from unittest import mock

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.claude import ClaudeSDKClient, _transcript, query
from flyteplugins.agents.claude._stored_session import StoredSession
from flyteplugins.agents.core import ConfigError, DriftError
from flyteplugins.agents.core.testing import Call, Reply, World
from flyteplugins.agents.core.testing._suite.base import echo

exhaustive = pytest.mark.exhaustive
CHOSEN = str(uuid.UUID(int=7, version=4))


def two_commands(conversation):
    if conversation.turn > 2:
        return Reply(text="Done.")
    name = f"{conversation.prompts[-1]}{conversation.turn}"
    return Reply(calls=[Call("Bash", {"command": f"echo {name} | tee -a log"})])


def shell(world, **options):
    env = {"CLAUDE_CODE_MAX_RETRIES": "0", "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}
    return world.driver.options(tools=["Bash"], allowed_tools=["Bash"], cwd=world.folder, env=env, **options)


async def ask(entry, prompt, options):
    keywords = {"run_id": prompt} if entry is query else {}
    return [message async for message in entry(prompt=prompt, options=options, **keywords)][-1].session_id


def plain(value):
    return re.sub(r'[0-9a-f]{12}|"signature": "[^"]*"|, "is_error": false', "", json.dumps(value, sort_keys=True))


def items(entries):
    return [plain(entry["message"]["content"]) for entry in entries if entry["type"] in ("user", "assistant")]


async def sessions(world, store):
    """The messages of every session, as they lie on disk and in the store, dead branches included."""
    files = (world.folder / "home/.claude/projects").glob("*/*.jsonl")
    found = [sorted(items(map(json.loads, file.read_text().splitlines())) for file in files)]
    if store:
        project = sdk.project_key_for_directory(world.folder)
        keys = [{"project_key": project, "session_id": one["session_id"]} for one in await store.list_sessions(project)]
        found.append(sorted([items(await store.load(key)) for key in keys]))
    return found


WAYS = {
    "resume": lambda earlier: {"resume": earlier},
    "continue": lambda _: {"continue_conversation": True},
    "fork": lambda earlier: {"resume": earlier, "fork_session": True},
}


@pytest.mark.parametrize(
    ("way", "stored", "crash"),
    [
        ("resume", False, 5),
        pytest.param("resume", True, 5, marks=exhaustive),
        pytest.param("resume", True, 2, marks=exhaustive),
        pytest.param("continue", False, 4, marks=exhaustive),
        pytest.param("continue", True, 7, marks=exhaustive),
        pytest.param("fork", False, 5, marks=exhaustive),
        pytest.param("fork", True, 5, marks=exhaustive),
    ],
)
async def test_restarted_program_leaves_the_bare_sdks_sessions(world, tmp_path, way, stored, crash):
    async def program(world, entry, store):
        world.script = two_commands
        ids = [await ask(entry, "One", shell(world, session_store=store, session_id=CHOSEN))]
        for prompt in ("Two", "Three"):
            ids.append(await ask(entry, prompt, shell(world, session_store=store, **WAYS[way](ids[-1]))))
        history = [(result.args, result.text.split()[0]) for result in world.last.results], world.last.prompts
        return ids[0], len(set(ids)), history, (world.folder / "log").read_text(), await sessions(world, store)

    expected = await program(world, sdk.query, sdk.InMemorySessionStore() if stored else None)
    with World(world.driver, tmp_path / "ours") as own:
        store = sdk.InMemorySessionStore() if stored else None
        await own.crash(crash, program(own, query, store))
        assert await program(own, query, store) == expected
        assert (len(own.provider.answered), own.provider.refused) == (9, [])


@pytest.mark.parametrize(
    ("stored", "copied"),
    [
        (True, 0),
        pytest.param(True, 3, marks=exhaustive),
        pytest.param(False, 0, marks=exhaustive),
        pytest.param(False, 3, marks=exhaustive),
    ],
)
async def test_fork_has_its_whole_history_after_a_crash_while_that_was_copied(world, stored, copied):
    def cut_short(entries):
        messages = [place for place, entry in enumerate(entries) if entry["type"] in ("user", "assistant")]
        assert messages[copied] > 0  # The CLI describes the session before it copies the history.
        return entries[: messages[copied]]

    def fork():
        return ask(query, "Two", shell(world, session_store=store, session_id=CHOSEN, **WAYS["fork"](earlier)))

    world.script, store = two_commands, sdk.InMemorySessionStore() if stored else None
    earlier = await ask(sdk.query, "One", shell(world, session_store=store))
    await fork()
    if store:
        key = {"project_key": sdk.project_key_for_directory(world.folder), "session_id": CHOSEN}
        left = cut_short(await store.load(key))
        await store.delete(key)
        await store.append(key, left)
    else:
        (file,) = (world.folder / "home/.claude/projects").glob(f"*/{CHOSEN}.jsonl")
        _transcript.write(file, cut_short(_transcript.read(file)))
    await fork()
    assert [len(session) for session in sorted((await sessions(world, store))[-1], key=len)] == [9, 18]
    world.script = echo
    await ask(sdk.query, "Three", shell(world, session_store=store, resume=CHOSEN))
    assert [result.text.split()[0] for result in world.last.results] == ["One1", "One2", "Two1", "Two2"]
    assert world.last.prompts == ["One", "Two", "Three"]


@exhaustive
@pytest.mark.parametrize("new_machine", [False, True])
async def test_clients_session_can_be_resumed_by_the_bare_sdk(world, new_machine):
    async def chat():
        messages = []
        async with ClaudeSDKClient(shell(world), run_id="chat") as client:
            for prompt in ("One", "Two"):
                await client.query(prompt)
                messages += [message async for message in client.receive_response()]
        return messages

    world.script = two_commands
    await world.crash(5, chat())
    if new_machine:
        shutil.rmtree(world.folder / "home/.claude")
    messages = await chat()
    stored = sdk.get_session_messages(messages[-1].session_id, directory=str(world.folder))
    answers = [message.uuid for message in messages if isinstance(message, sdk.AssistantMessage)]
    assert answers == [message.uuid for message in stored if message.type == "assistant"]
    world.script = echo
    await ask(sdk.query, "Three", shell(world, continue_conversation=True))
    assert [result.text.split()[0] for result in world.last.results] == ["One1", "One2", "Two1", "Two2"]
    assert (world.last.prompts, len((await sessions(world, None))[0])) == (["One", "Two", "Three"], 1)


@exhaustive
async def test_resumed_history_is_part_of_the_identity_but_is_not_stored_again(world):
    world.script = lambda _: Reply(text="Done.")
    earlier = await ask(sdk.query, "The albatross.", shell(world))
    await ask(query, "Go on.", shell(world, resume=earlier))
    assert ("The albatross." in world.last.prompts, b"albatross" in world.stored()) == (True, False)
    with pytest.raises(DriftError):
        await ask(query, "Go on.", shell(world, resume=CHOSEN))
    with pytest.raises(ConfigError, match="memory_key= and resume="):
        await world.run(resume=earlier, memory_key="chat", run_id="both")


@exhaustive
@pytest.mark.parametrize("way", WAYS)
async def test_run_goes_on_in_a_session_that_a_replay_has_made_again(world, way):
    async def program():
        await ask(query, "Two", shell(world, **WAYS[way](await ask(query, "One", shell(world)))))

    world.script = two_commands
    await world.crash(4, program())
    shutil.rmtree(world.folder / "home/.claude")
    await program()
    done = ["One1", "One2", "Two1", "Two2"]
    assert [result.text.split()[0] for result in world.last.results] == done
    assert ((world.folder / "log").read_text().split(), len(world.provider.answered)) == (done, 6)


@exhaustive
async def test_append_that_fails_is_tried_again(world):
    class Unsteady(sdk.InMemorySessionStore):
        failures = 2

        async def append(self, key, entries):
            if self.failures:
                self.failures -= 1
                raise ConnectionError
            await super().append(key, entries)

    world.script, store = echo, Unsteady()
    await ask(query, "One", shell(world, session_store=store))
    on_disk, in_store = await sessions(world, store)
    assert in_store == on_disk != []


@exhaustive
@pytest.mark.parametrize("flush", ["eager", "batched"])
async def test_store_has_the_calls_of_a_response_that_is_cut_short(world, flush):
    class Watched(sdk.InMemorySessionStore):
        text = ""

        async def append(self, key, entries):
            await super().append(key, entries)
            self.text += "".join(items(entries))

    def has_result(name):
        return f'"content": "{name}"' in store.text

    def at_turn_after(name, steps):
        def condition(_):
            if world.steps == steps:
                world.wait_until(lambda: has_result(name) if flush == "eager" else name in mirrored)
            return world.steps == steps

        return condition

    def add(self, frame):
        original(self, frame)
        mirrored.extend(re.findall(r'"content": "(One\d)"', "".join(items(frame["entries"]))))

    world.script, store, mirrored, original = two_commands, Watched(), [], StoredSession.add
    options = shell(world, session_store=store, session_store_flush=flush)
    with mock.patch.object(StoredSession, "add", add):
        for steps, name in enumerate(["One1", "One2"], 1):
            world.crash_when(at_turn_after(name, steps))
            await world.crash(None, ask(query, "One", options))
            assert has_result(name)
    session = await ask(query, "One", options)
    on_disk, in_store = await sessions(world, store)
    assert (in_store, len(in_store[0])) == (on_disk, 9)  # The prompt, three answers of two blocks, and two results.
    world.script = echo
    await ask(sdk.query, "Two", shell(world, session_store=store, resume=session))
    assert [result.text.split()[0] for result in world.last.results] == ["One1", "One2"]


@exhaustive
async def test_copy_that_a_retry_works_on_is_never_the_conversation_to_continue(world):
    world.script, projects = two_commands, world.folder / "home/.claude/projects"
    await world.crash(1, ask(query, "One", shell(world, session_id=CHOSEN)))
    left = {}

    def keep_copy(_):
        copies = lambda: [file for file in projects.glob("*/*.jsonl") if file.stem != CHOSEN]  # noqa: E731
        world.wait_until(lambda: any("parentUuid" in file.read_text() for file in copies()))
        left.update({file: file.read_bytes() for file in copies()})
        return True

    world.crash_when(keep_copy)
    await world.crash(None, ask(query, "One", shell(world, session_id=CHOSEN)))
    for file, content in left.items():  # As a SIGKILL leaves it.
        file.write_bytes(content)
    world.script = echo
    assert await ask(query, "Two", shell(world, continue_conversation=True)) == CHOSEN


@exhaustive
async def test_hook_of_a_replayed_call_gets_the_id_of_the_session(world):
    ids = []

    async def observe(event, *_):
        ids.append(event["session_id"])
        return {}

    world.script = two_commands
    options = shell(world, session_id=CHOSEN, hooks={"PostToolUse": [sdk.HookMatcher(hooks=[observe])]})
    for _ in range(2):
        await ask(query, "One", options)
    assert ids == [CHOSEN] * 4
