"""Give a run the history that it first saw, and give its session each item once.

The session and the journal cannot be written together, and a session may be gone after a crash, as one in memory is. So
each write is noted with a fingerprint of the session as it was before. A replay writes again only to a session that is
still in that state, or is known to have lost its items. A write that has no note may have happened, so the session is
searched for it.
"""

import copy
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from agents import OpenAIConversationsSession, RunContextWrapper, Session, TResponseInputItem, Usage

from flyteplugins.agents.core import DriftError, Tokens, fingerprint
from flyteplugins.agents.core.adapter import Call, Json, Outcome, Run, to_json

from . import _codec, _sdk
from ._refill import refill_of

logger = logging.getLogger("flyteplugins.agents")

Wrapper: TypeAlias = RunContextWrapper[Any] | None
Items: TypeAlias = list[TResponseInputItem]

ALL = 2**31 - 1  # Without a limit, a session may apply one of its own.


def identify(session: Session | None) -> str | None:
    """Return what tells a session's runs from another's. A server's conversation gets its id only once it is used."""
    return None if isinstance(session, OpenAIConversationsSession) else _id_of(session)


def _id_of(session: Session | None) -> str:
    return str(getattr(session, "session_id", ""))


class RecordedSession(_sdk.SessionProxy):
    """The user's session, as one attempt of a run reads and writes it."""

    def __init__(self, session: Session, run: Run) -> None:
        super().__init__(session)
        self._run = run
        self._refill = refill_of(session)
        self._number = 0  # That of the latest note of a write.
        self.is_rewriting = False  # Whether the session lacked that note's items.
        self._has_warned = False
        self._has_read = False
        # A key for each item that the session holds now, and how many it held after the latest note.
        self._held: list[str] = []
        self._noted_length: int | None = None
        # Whether an earlier attempt may have done the first thing that has no note.
        self._in_doubt = False
        # Items that have a note, and that this attempt has not come to yet.
        self._noted: Counter[str] = Counter()

    async def get_items(self, limit: int | None = None, *, wrapper: Wrapper = None) -> Items:
        """Only the first read is the run's history. With later ones, the SDK checks its own writes."""

        async def read() -> Json:
            return to_json(await self.read_history(limit, wrapper))

        if self._has_read:
            return list(self.give_history(await self.read_history(limit, wrapper)))
        self._has_read = True
        await self._begin(wrapper)
        return list(self.give_history(copy.deepcopy(await self._run.once("session history", read))))

    async def add_items(self, items: Items, *, wrapper: Wrapper = None) -> None:
        await self._begin(wrapper)
        self.is_current, position = False, self._run.branch().position
        missing = [(_slot(position, item), item) for item in items]
        to_write: Items = []

        async def write() -> Json:
            nonlocal to_write
            new = [item for _, item in missing]
            present = self._already_written(new) if self._in_doubt else 0
            before = self._held[: len(self._held) - present]
            await self._add([*to_write, *new[present:]], wrapper)
            to_write = []
            return {"before": _digest(before), "items": [slot for slot, _ in missing]}

        covered = self._take_noted(missing)
        to_write += covered if self.is_rewriting else []
        while missing:
            self._number += 1
            note, is_replayed = await self._next_note(write, str(self._number))
            self._noted.update(note.get("items", ()))
            covered = self._take_noted(missing)
            self.is_rewriting = is_replayed and self._has_lost(note, covered, [*self._held, *map(key_of, to_write)])
            to_write += covered if self.is_rewriting else []
            if self._refill.is_needed:
                self._refill.written.add((self._run.id, self._number))
        await self._add(to_write, wrapper)

    def _has_lost(self, note: Json, items: Items, held: list[str]) -> bool:
        """Whether a session that holds `held` needs the items of a replayed write again."""
        if self._run.forked or not items:
            return False
        if note["before"] == _digest(held):
            self._refill.is_needed = True
            return True
        is_there = _contains(held, list(map(key_of, items)))
        if self._refill.is_needed:
            is_written = (self._run.id, self._number) in self._refill.written
            return not (is_written or (is_there and len(held) >= note["length"]))
        if not (is_there or self._has_warned or hasattr(self.session, "run_compaction")):
            self._has_warned = True
            logger.warning(
                "The session of run %r lacks items that an earlier attempt wrote. They are not written again, since "
                "it has changed in other ways too. If a restart emptied it, fill it in the same way at each start.",
                self._run.id,
            )
        return False

    async def pop_item(self, *, wrapper: Wrapper = None) -> TResponseInputItem | None:
        """The SDK does this only between tries of a live request."""
        if self._run.forked:
            return None
        item: TResponseInputItem | None = await self.call("pop_item", wrapper=wrapper)
        del self._held[-1:]
        return item

    async def clear_session(self, *, wrapper: Wrapper = None) -> None:
        if not self._run.forked:
            await self.call("clear_session", wrapper=wrapper)
            self._held = []

    async def compact(self, args: Any = None, *, wrapper: Wrapper = None) -> None:
        """Let the session decide once whether to compact. If it does, record the result, which has been paid for."""
        run_compaction, usage = super().compact, wrapper.usage if wrapper else Usage()

        async def compact() -> Json:
            before, spent = self._held, vars(_codec.to_tokens(usage))
            if self._run.forked or (self._in_doubt and len(before) != self._noted_length):  # Compacted already.
                return {"before": None}
            await run_compaction(args, wrapper=wrapper)
            after = await self._read_all(wrapper)
            compacted = to_json(after) if before != self._held else None
            tokens = {name: count - spent[name] for name, count in vars(_codec.to_tokens(usage)).items()}
            return {"before": _digest(before), "compacted": compacted, "tokens": tokens}

        # Its name is the turn's, since a turn that is asked for again may lead to another compaction.
        note, is_replayed = await self._next_note(compact, f"compaction {self._run.branch().position}")
        if is_replayed and not self._run.forked:
            self.note_response((args or {}).get("response_id"))
            if note.get("compacted") is not None and note["before"] == _digest(self._held):
                await self.clear_session(wrapper=wrapper)
                await self._add(copy.deepcopy(note["compacted"]), wrapper)
        if (tokens := Tokens(**note.get("tokens", {}))).requests:
            await self._count(tokens)
            if is_replayed:
                usage.add(_codec.to_sdk_usage(tokens))

    async def _count(self, tokens: Tokens) -> None:
        """Add a compaction's tokens to the run's usage."""

        async def spent() -> Outcome:
            return Outcome(value="Compacted the session.", tokens=tokens)

        await self._run.branch().step(Call("", "compact_session", {}), spent)

    async def _begin(self, wrapper: Wrapper) -> None:
        if self._noted_length is not None:
            return

        async def start() -> Json:
            return {"before": _digest(self._held), "session": _id_of(self.session)}

        await self._read_all(wrapper)
        note, _ = await self._next_note(start, "start")
        # Without a run id, core has matched the session's id already, unless the caller said to go on regardless.
        must_match = note["before"] != _digest(self._held) or (self._run.options.run_id and identify(self.session))
        if must_match and note["session"] != _id_of(self.session):
            raise DriftError(
                f"Run {self._run.id!r} was recorded with another conversation as its session=. "
                "Give each conversation's run its own run_id= or name=."
            )

    async def _next_note(self, act: Callable[[], Awaitable[Json]], name: str) -> tuple[Json, bool]:
        """Return the recorded note, or else the one that `act` gives, and whether it was recorded."""
        is_replayed = True

        async def act_and_measure() -> Json:
            nonlocal is_replayed
            is_replayed = False
            return await act() | {"length": len(self._held)}

        note = await self._run.once(f"session {name}", act_and_measure)
        self._in_doubt, self._noted_length = is_replayed, note["length"]
        return note, is_replayed

    def _take_noted(self, missing: list[tuple[str, TResponseInputItem]]) -> Items:
        """Remove the items that have a note from `missing`, and return them."""
        covered, rest = [], []
        for slot, item in missing:
            if self._noted[slot]:
                self._noted[slot] -= 1
                covered.append(item)
            else:
                rest.append((slot, item))
        missing[:] = rest
        return covered

    def _already_written(self, items: Items) -> int:
        """How many of these items, from the first, an attempt wrote before it could note that."""
        keys, added = list(map(key_of, items)), self._held[self._noted_length :]
        if _contains(added, keys):
            return len(keys)
        return next((count for count in range(len(keys) - 1, 0, -1) if added[-count:] == keys[:count]), 0)

    async def _add(self, items: Items, wrapper: Wrapper) -> None:
        if items and not self._run.forked:
            await self.call("add_items", items, wrapper=wrapper)
            self._held, self.is_current = [*self._held, *map(key_of, items)], True

    async def _read_all(self, wrapper: Wrapper) -> Sequence[Json]:
        items: Sequence[Json] = await self.call("get_items", limit=ALL, wrapper=wrapper)
        self._held = list(map(key_of, items))
        return items


def _contains(keys: list[str], part: list[str]) -> bool:
    return any(keys[start : start + len(part)] == part for start in range(len(keys)))


def _slot(position: str, item: Json) -> str:
    """Identify an item by its turn and its kind, since its text may differ between attempts."""
    return _digest([position, item.get("type", "message"), item.get("role"), item.get("call_id")])


def key_of(item: Json) -> str:
    """Identify an item by what any session keeps of it. Some add ids, or turn text into a list of parts."""
    content = item.get("content") or ""
    text = content if isinstance(content, str) else "".join(str(part.get("text", "")) for part in content)
    return _digest([item.get("type", "message"), item.get("role"), item.get("call_id"), text])


def _digest(parts: Sequence[object]) -> str:
    return fingerprint({"parts": parts})[:24]
