"""A retry completes a session as the bare SDK would have written it.

Each test lets a run finish and then cuts its session short, so that nothing depends on how far a killed CLI got.
"""

import re
import runpy
import uuid
from pathlib import Path

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.claude import _transcript, query
from flyteplugins.agents.core.testing import Call, Reply, World

pytestmark = pytest.mark.exhaustive
_shared = runpy.run_path(str(Path(__file__).with_name("test_sessions.py")))
shell, items, plain = _shared["shell"], _shared["items"], _shared["plain"]
SOURCE, FORK = (str(uuid.UUID(int=number, version=4)) for number in (1, 2))
FORKING = {"resume": SOURCE, "fork_session": True, "session_id": FORK}
PATH = re.compile(r"/\S+\.jsonl")


def one_command(conversation):
    if conversation.turn > 1:
        return Reply(text="Done.")
    return Reply(calls=[Call("Bash", {"command": f"echo {len(conversation.prompts)}"})])


class Sessions:
    """The sessions of a world, in a store or on disk."""

    def __init__(self, world, stored):
        self.world, self.store = world, sdk.InMemorySessionStore() if stored else None
        self.project = sdk.project_key_for_directory(world.folder)
        self.folder = world.folder / "home/.claude/projects" / self.project
        world.script = one_command

    async def ask(self, prompt, entry=sdk.query, **options):
        """Return the id of the last message of the answer."""
        keywords = {"run_id": "run"} if entry is query else {}
        messages = entry(prompt=prompt, options=shell(self.world, session_store=self.store, **options), **keywords)
        return [message.uuid async for message in messages if isinstance(message, sdk.AssistantMessage)][-1:]

    async def load(self, session):
        if self.store:
            return await self.store.load({"project_key": self.project, "session_id": session})
        return _transcript.read(self.folder / f"{session}.jsonl")

    async def put(self, session, entries):
        if self.store:
            await self.store.delete(key := {"project_key": self.project, "session_id": session})
            await self.store.append(key, entries)
        else:
            _transcript.write(self.folder / f"{session}.jsonl", entries)

    async def keep_messages(self, session, count):
        entries = await self.load(session)
        ends = [place + 1 for place, entry in enumerate(entries) if entry["type"] in ("user", "assistant")]
        await self.put(session, entries[: ends[count - 1] if count else 1])

    async def contents(self, session):
        """Return all messages of a session, and those that the SDK reads as its conversation."""
        folder = str(self.world.folder)
        if self.store:
            read = await sdk.get_session_messages_from_store(self.store, session, directory=folder)
        else:
            read = sdk.get_session_messages(session, directory=folder)
        return items(await self.load(session)), [plain(message.message["content"]) for message in read]


async def fork_before_the_last_turn(sessions):
    (answer,) = await sessions.ask("One", session_id=SOURCE)
    await sessions.ask("Two", resume=SOURCE)
    return FORKING | {"resume_session_at": answer}


async def fork_of_a_session_with_a_dead_branch(sessions):
    answer = (await fork_before_the_last_turn(sessions))["resume_session_at"]
    await sessions.ask("Instead", resume=SOURCE, resume_session_at=answer)
    return FORKING


async def fork_of_a_compacted_session(sessions):
    sessions.world.script = lambda _: Reply(text="Done.")
    await sessions.ask("One", session_id=SOURCE)
    for prompt in ("More", "/compact"):
        await sessions.ask(prompt, resume=SOURCE)
    assert any(entry.get("isCompactSummary") for entry in await sessions.load(SOURCE))
    return FORKING


async def resume_after_an_unfinished_call(sessions):
    await sessions.ask("One", session_id=SOURCE)
    await sessions.keep_messages(SOURCE, 3)
    return {"resume": SOURCE}


async def resume_after_an_unanswered_prompt(sessions):
    await sessions.ask("One", session_id=SOURCE)
    await sessions.keep_messages(SOURCE, 1)
    return {"resume": SOURCE}


@pytest.mark.parametrize(
    ("prepare", "stored", "messages_left"),
    [
        (fork_before_the_last_turn, True, 0),
        (fork_before_the_last_turn, False, 7),
        (fork_of_a_session_with_a_dead_branch, True, 3),
        (fork_of_a_compacted_session, True, 0),
        (resume_after_an_unfinished_call, False, 6),
        (resume_after_an_unfinished_call, True, 5),
        (resume_after_an_unanswered_prompt, False, 3),
    ],
)
async def test_retry_leaves_the_history_that_the_bare_sdk_leaves(world, tmp_path, prepare, stored, messages_left):
    async def program(world, entry):
        sessions = Sessions(world, stored)
        options = await prepare(sessions)
        session = options.get("session_id", SOURCE)
        await sessions.ask("Two", entry, **options)
        if entry is query:
            await sessions.keep_messages(session, messages_left)
            await sessions.ask("Two", entry, **options)
        found = await sessions.contents(session)
        assert {file.stem for file in sessions.folder.glob("*.jsonl")} <= {SOURCE, FORK}
        await sessions.ask("Three", resume=session)
        # The summary of a compaction names the transcript's file, which is in another folder in each world.
        seen = world.last.prompts, [result.text.splitlines()[0] for result in world.last.results]
        return [[PATH.sub("", text) for text in texts] for texts in (*found, *seen)], len(world.provider.answered)

    expected = await program(world, sdk.query)
    with World(world.driver, tmp_path / "ours") as own:
        assert await program(own, query) == expected


async def test_fork_on_disk_loses_the_result_that_a_killed_cli_invented(world):
    sessions = Sessions(world, stored=False)
    options = await fork_before_the_last_turn(sessions)
    await sessions.ask("Instead", query, **options)
    expected = await sessions.contents(FORK)
    await sessions.keep_messages(FORK, 10)
    *entries, result = await sessions.load(FORK)
    result["message"]["content"][0] |= {"content": "Exit code 137", "is_error": True}
    await sessions.put(FORK, [*entries, result])
    await sessions.ask("Instead", query, **options)
    assert await sessions.contents(FORK) == expected


@pytest.mark.parametrize("flush", ["batched", "eager"])
async def test_store_gets_each_result_once_if_the_later_of_two_calls_ended_first(world, flush):
    def two_at_once(conversation):
        calls = [Call("Bash", {"command": f"echo {word}"}) for word in ("first", "second")]
        return Reply(text="Done.") if conversation.turn > 1 else Reply(calls=calls)

    def output(entry):
        return entry.get("toolUseResult", {}).get("stdout")

    def reminders(entries):
        end = max(place for place, entry in enumerate(entries) if entry["type"] == "assistant")
        return [entry["attachment"]["type"] for entry in entries[:end] if "attachment" in entry]

    sessions, world.script = Sessions(world, stored=True), two_at_once
    await sessions.ask("One", query, session_id=SOURCE, session_store_flush=flush)
    whole = await sessions.load(SOURCE)
    first, second = (entry for entry in whole if entry["type"] == "assistant" and "echo" in items([entry])[0])
    asked = [*whole[: whole.index(first) + 1], second | {"parentUuid": first["uuid"]}]
    await sessions.put(SOURCE, [*asked, *(entry for entry in whole if output(entry) == "second")])

    await sessions.ask("One", query, session_id=SOURCE, session_store_flush=flush)
    entries, (everything, conversation) = await sessions.load(SOURCE), await sessions.contents(SOURCE)
    assert list(filter(None, map(output, entries))) == ["second", "first"]
    assert (sorted(everything), conversation) == (sorted(items(whole)), everything)
    assert reminders(entries) == reminders(whole)
    await sessions.ask("Two", resume=SOURCE)
    assert sorted(result.text.split()[0] for result in world.last.results[:2]) == ["first", "second"]


async def test_retry_finds_the_history_on_disk_if_the_session_began_without_the_store(world):
    on_disk, in_store = Sessions(world, stored=False), Sessions(world, stored=True)
    await on_disk.ask("One", session_id=SOURCE)
    await in_store.ask("Two", query, resume=SOURCE)
    expected = items(await in_store.load(SOURCE))
    await in_store.keep_messages(SOURCE, 2)
    await in_store.ask("Two", query, resume=SOURCE)
    assert (items(await in_store.load(SOURCE)), len(world.provider.answered)) == (expected, 4)
