"""Conversations agree with a plain list of exchanges, whatever is done to them and however the steps interleave."""

import asyncio
import copy
import itertools
import random

import pytest

from flyteplugins.agents.core._journal import conversations

KEY = "ann"
FOLDER = conversations.folder_of(KEY)
WINDOWS = (None, 0, 1, 3)


class Records:
    """Records in memory. Each request lets other tasks in first, a seeded number of times."""

    def __init__(self, chance):
        self.chance, self.values, self.created, self.reads = chance, {}, [], 0

    async def pause(self):
        for _ in range(self.chance.choice([0, 1, 1, 2, 8])):
            await asyncio.sleep(0)

    async def create(self, folder, name, value):
        await self.pause()
        if (folder, name) not in self.values:
            self.values[folder, name] = copy.deepcopy(value)
            self.created += [(name, value)] if folder == FOLDER else []
        return copy.deepcopy(self.values[folder, name])

    async def names(self, folder):
        await self.pause()
        return sorted(name for other, name in self.values if other == folder)

    async def read(self, folder, names):
        await self.pause()
        self.reads += len(names := list(names))
        return {name: copy.deepcopy(self.values[folder, name]) for name in names if (folder, name) in self.values}

    async def delete(self, folder, names):
        for name in list(names):
            await self.pause()
            self.values.pop((folder, name), None)


class Chat:
    """A store, and the model: the exchanges as they were given, in the order of their positions."""

    location = "memory"

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.records = Records(self.chance)
        self.given = {}
        self.stored_runs = {}
        self.numbers = itertools.count()

    def exchange(self, id, revision):
        number, pick = next(self.numbers), self.chance.choice
        state = pick([{}, {"user:n": number}, {f"user:{number}": "x" * pick([10, 3000])}])
        messages = pick([[f"said {number}"], [f"said {number}"], [] if state else ["."]])
        self.given[id, revision] = {"id": id, "revision": revision, "messages": messages, "state": state}
        return copy.deepcopy(self.given[id, revision])

    async def write_format_1(self, count):
        """Writers could tie for a position then, and a revision was told only by its name."""
        for position in range(1, count + 1):
            for id in sorted(self.chance.sample(["0a", "7b", "c3", "e4", "f5", "f6"], self.chance.choice([1, 1, 2]))):
                revision = sum(other == id for other, _ in self.given)
                parts = {k: v for k, v in self.exchange(id, revision).items() if k in ("messages", "state")}
                await self.records.create(FOLDER, f"{position:09}-{id}-{revision}", {"format": 1, "key": KEY, **parts})

    def expected(self, window, through="z"):
        latest = {}
        # An exchange that is added during a deletion may take a freed position before it, and is then deleted too.
        for name, record in sorted(self.records.created, key=lambda created: created[0]):
            if name <= through and "deleted" in record:
                latest = {}
            elif name <= through:
                _, id, revision = name.split("-") if record["format"] == 1 else ("", record["id"], record["revision"])
                latest[id] = self.given[id, int(revision)]
        state = {key: value for one in latest.values() for key, value in one["state"].items()}
        messages = [one["messages"] for one in latest.values() if window is None or one["messages"]]
        return messages if window is None else messages[::-1][:window][::-1], state

    async def run(self):
        run_id, window = f"{next(self.numbers):x}", self.chance.choice(WINDOWS)
        self.stored_runs[run_id] = None
        through, found = await conversations.read_and_keep(self, FOLDER, window=window, run_id=run_id)
        assert content(found) == self.expected(window, through)
        self.stored_runs[run_id] = window, through
        for revision in range(self.chance.choice([1, 1, 1, 2, 3])):
            exchange = self.exchange(run_id, revision)
            await conversations.add(self, KEY, exchange, after=through)
            saved = self.times_saved(run_id, revision)
            await conversations.add(self, KEY, exchange, after=through)  # As after a crash just then.
            assert saved == 1 == self.times_saved(run_id, revision) or self.was_deleted_after(through)
        assert self.times_saved(run_id, 0)

    def times_saved(self, id, revision):
        return sum((one.get("id"), one.get("revision")) == (id, revision) for _, one in self.records.created)

    def was_deleted_after(self, through):
        return any(name > through and "deleted" in record for name, record in self.records.created)

    async def delete(self):
        await conversations.delete(self, KEY)
        await self.collect()

    async def collect(self):
        async def is_stored(reader):
            return reader["run"] in self.stored_runs

        await conversations.collect(self, FOLDER, is_stored)

    async def delete_a_run(self):
        if ended := [run_id for run_id, read in self.stored_runs.items() if read]:
            del self.stored_runs[self.chance.choice(ended)]
            await self.collect()

    async def check(self):
        for window in WINDOWS:
            assert content(await conversations.read(self, FOLDER, window=window)) == self.expected(window)
        for window, through in self.stored_runs.values():
            replayed = await conversations.read(self, FOLDER, window=window, through=through)
            assert content(replayed) == self.expected(window, through)


def content(conversation):
    return [exchange["messages"] for exchange in conversation.exchanges], conversation.state


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.exhaustive)], ids=str)
async def test_conversation_agrees_with_the_model(seeds):
    for seed in seeds:
        print("seed", seed)
        chat = Chat(seed)
        await chat.write_format_1(chat.chance.choice([0, 0, 2, 8]))
        for _ in range(6):
            actions = chat.chance.choices([chat.run, chat.delete, chat.delete_a_run], [8, 1, 2], k=4)
            await asyncio.gather(*(action() for action in actions))
            await chat.check()
        chat.stored_runs.clear()
        await chat.delete()
        left = [record for (folder, _), record in chat.records.values.items() if folder == FOLDER]
        assert all("deleted" in record for record in left)


async def test_growing_state_takes_linear_space_and_few_reads():
    chat = Chat(0)
    for number in range(200):
        exchange = {"id": f"{number:x}", "revision": 0, "messages": ["Hi."], "state": {f"user:{number}": "x" * 100}}
        await conversations.add(chat, KEY, exchange, after=max(await chat.records.names(FOLDER), default=""))
    chat.records.reads = 0
    found = await conversations.read(chat, FOLDER, window=2)
    assert (len(found.state), len(found.exchanges)) == (200, 2)
    assert chat.records.reads <= 32
    assert len(str(chat.records.values)) < 200 * 2600  # With all the state in each record, this would be 2.4 MB.
