"""Give the SDK's own session, on disk or in a `session_store`, each item of a run once.

The first attempt's CLI works on the session itself, as it would without us. A later CLI would add the replayed turns
again, with our denials in place of the finished calls' results. So it works on a scratch copy of the session as the run
found it, and we carry over what the session lacks at the end of each response. If the run forks a session, a later CLI
forks a scratch copy of the source, since only the CLI knows which part of the history a fork gets.
"""

import asyncio
import collections
import contextlib
import itertools
import json
import os
import re
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Json, Run

from . import _sdk, _transcript
from ._merge import Merge, Update

OPTIONS = ("resume", "continue_conversation", "session_id", "fork_session", "resume_session_at")
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# As in the SDK: the pauses before a failed `append` is tried again, and how long one may take.
_RETRY_SECONDS = (0.2, 0.8)
_APPEND_SECONDS = 60
# How the id of a scratch copy begins. A process that is killed leaves its copy behind until the next attempt.
_SCRATCH = "5c7a7c40-f17e"


class StoredSession:
    """The session of one attempt.

    Attributes:
        id: The session's id, which is the same in every attempt.
        cli_id: The id under which this attempt's CLI works.
        is_resumed: The session has a history from before the run.
    """

    def __init__(self, run: Run, options: sdk.ClaudeAgentOptions) -> None:
        self.id = self.cli_id = ""
        self.is_resumed = False
        self._run = run
        self._options = options
        self._store = options.session_store
        self._project = sdk.project_key_for_directory(options.cwd)
        self._history_ids: set[str] = set()
        self._leaf_at_start: str | None = None
        self._waiting: list[Json] = []
        self._entries: list[Json] = []
        self._of_sub_agents = collections.defaultdict[str, list[Json]](list)
        self._saved = {"store": 0, "file": 0}
        self._is_append_in_doubt = False
        self._earlier_ids: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        self._has_added = {"store": False, "file": False}

    @contextlib.asynccontextmanager
    async def opened(self, options: sdk.ClaudeAgentOptions) -> AsyncIterator[sdk.ClaudeAgentOptions]:
        """Yield `options` with the session that the CLI is to work on."""
        is_first = False

        async def choose() -> Json:
            nonlocal is_first
            is_first = not (self._run.forked or self._run.branch().has_later_turn)
            source = options.resume or (await self._latest() if options.continue_conversation else None)
            own = options.session_id or (None if options.fork_session else source) or str(uuid.uuid4())
            found = await self._load(source)
            return {
                "id": own,
                "source": source,
                "leaf": _transcript.leaf(found),
                "last": _transcript.last_answer(found),
            }

        _sdk.validate_session_store_options(options)
        chosen = await self._run.once("session", choose)
        self.id = self.cli_id = _derived(chosen["id"], self._run.id) if self._run.forked else chosen["id"]
        source = chosen["source"]
        self.is_resumed = source is not None
        async with contextlib.AsyncExitStack() as stack:
            options = await _sdk.with_session_on_disk(
                stack, replace(options, resume=source, continue_conversation=False)
            )
            if is_first:
                options = replace(options, session_id=None if source == self.id else self.id)
            else:
                options = await self._on_scratch_copy(stack, options, chosen)
            # With this flag the CLI sends us each entry that it writes.
            mirror = {"session-mirror": None} if self._store or not is_first else {}
            yield replace(options, session_store=None, extra_args=options.extra_args | mirror)

    def add(self, frame: Json) -> None:
        """Take the entries that the CLI has written to one of its transcripts."""
        _, is_of_sub_agent, name = frame["filePath"].removesuffix(".jsonl").partition(f"/{self.cli_id}/")
        (self._of_sub_agents[name] if is_of_sub_agent else self._waiting).extend(frame["entries"])

    def as_stored(self, item: Json) -> Json:
        """Return a message or an entry with the ids that it has in the session."""
        if self.cli_id == self.id:
            return item
        name = _transcript.key(item) or ""
        is_new = "uuid" in item and item["uuid"] not in self._history_ids
        if is_new and name in self._earlier_ids and not name.startswith(_transcript.PROMPT):
            self._aliases[item["uuid"]] = self._earlier_ids[name]
        ids = {field: self.id for field in ("session_id", "sessionId") if item.get(field) == self.cli_id}
        return item | ids | ({"uuid": self._aliases[item["uuid"]]} if item.get("uuid") in self._aliases else {})

    async def save_sub_agents(self, repair: Callable[[Json], Json]) -> None:
        """Write out the transcripts of sub-agents. Each one that a CLI starts has a new name."""
        while self._of_sub_agents:
            name, entries = self._of_sub_agents.popitem()
            if self.cli_id != self.id:
                entries = self._repaired(entries, repair)
                if self._has_file:
                    lines = [entry for entry in entries if entry["type"] != "agent_metadata"]
                    file = self._file().with_suffix("") / f"{name}.jsonl"
                    await asyncio.to_thread(_transcript.write, file, lines, append=True)
            if self._store:
                await _append(self._store, {**self._key(self.id), "subpath": name}, entries)

    async def save(self, repair: Callable[[Json], Json], is_ready: Callable[[Json], bool] = bool) -> None:
        """Bring the session up to date, as far as the first entry that `is_ready` rejects.

        `repair` takes the traces of a replay out of an entry.
        """
        await self.save_sub_agents(repair)
        await self.save_to_store(repair, is_ready)
        if self.cli_id != self.id and self._has_file and self._entries[self._saved["file"] :]:
            await asyncio.to_thread(self._save_file)

    async def save_to_store(self, repair: Callable[[Json], Json], is_ready: Callable[[Json], bool]) -> None:
        """As `save`, but only for the main agent's entries in the `session_store`."""
        ready = list(itertools.takewhile(is_ready, self._waiting))
        self._entries += ready if self.cli_id == self.id else self._repaired(ready, repair)
        del self._waiting[: len(ready)]
        if self._is_append_in_doubt or not (self._store and (new := self._entries[self._saved["store"] :])):
            return
        if self.cli_id != self.id:
            update = self._update("store", await self._store.load(self._key(self.id)) or [])
            new = update.added if update else []
        if new:
            self._is_append_in_doubt = True  # If it fails or is cancelled, only a retry finds out what has landed.
            await _append(self._store, self._key(self.id), new)
        self._saved["store"], self._is_append_in_doubt = len(self._entries), False

    @property
    def _has_file(self) -> bool:
        """Whether the session is kept on this machine. The SDK resumes a stored one in a temporary folder."""
        return not (self._store and self.is_resumed)

    def _save_file(self) -> None:
        stored = _transcript.read(file := self._file())
        if update := self._update("file", stored):
            _transcript.write(file, [*stored[: update.kept], *update.added])
        self._saved["file"] = len(self._entries)

    def _update(self, target: str, stored: list[Json]) -> Update | None:
        start = len(_transcript.up_to(stored, self._leaf_at_start))
        merge = Merge(stored, start, self._entries, self._saved[target])
        update = merge.update(self._history_ids, may_drop=target == "file", has_added=self._has_added[target])
        self._has_added[target] = update is not None
        return update

    def _repaired(self, entries: list[Json], repair: Callable[[Json], Json]) -> list[Json]:
        # The CLI's log of its own requests is not part of the conversation, and shows our denials.
        entries = [entry for entry in entries if not entry["type"].startswith("api-request")]
        entries = [self.as_stored(one if one.get("uuid") in self._history_ids else repair(one)) for one in entries]
        text = UUID.sub(lambda found: self._aliases.get(found[0], found[0]), json.dumps(entries))
        return list(json.loads(text))

    async def _on_scratch_copy(
        self, stack: contextlib.AsyncExitStack, options: sdk.ClaudeAgentOptions, chosen: Json
    ) -> sdk.ClaudeAgentOptions:
        attempts = range(1, self._run._attempt.state.attempts + 1)
        names = [f"{self._run.id}/{number}{suffix}" for number in attempts for suffix in ("/source", "")]
        scratch_ids = [_SCRATCH + _derived(self.id, name)[len(_SCRATCH) :] for name in names]
        (source_copy, self.cli_id), projects = scratch_ids[-2:], _projects_folder(options)

        def remove_copies() -> None:
            for name in scratch_ids:
                (projects / self._project / f"{name}.jsonl").unlink(missing_ok=True)

        remove_copies()
        stack.callback(remove_copies)
        stored = await self._load(self.id)
        self._earlier_ids = {name: entry["uuid"] for entry in stored if (name := _transcript.key(entry))}
        if (source := chosen["source"]) is None:
            return replace(options, session_id=self.cli_id, fork_session=False)
        now = stored if source == self.id else await self._load(source)
        # On a new machine, the replay of an earlier run may have made the session again, with new ids.
        base = _transcript.up_to(now, chosen["leaf"]) or _transcript.up_to_prompt_after(now, chosen.get("last"))
        if not base and self._store:  # If the session began without the store, that has only what was added since.
            base = _transcript.up_to(await self._load_file(source), chosen["leaf"])
        if not base:
            raise sdk.ProcessError(f"No conversation found with session ID: {source}, as it was when this run began.")
        self._history_ids = {entry["uuid"] for entry in base if "uuid" in entry}
        copy = self.cli_id if source == self.id else source_copy
        base = [entry | {"sessionId": copy} if "sessionId" in entry else entry for entry in base]
        await asyncio.to_thread(_transcript.write, projects / self._project / f"{copy}.jsonl", base)
        if source == self.id:
            self._leaf_at_start = _transcript.leaf(base)
            return replace(options, resume=copy, session_id=None, fork_session=False)
        self._aliases[copy] = source
        return replace(options, resume=copy, session_id=self.cli_id, fork_session=True)

    def _key(self, session_id: str) -> sdk.SessionKey:
        return {"project_key": self._project, "session_id": session_id}

    def _file(self, session_id: str | None = None) -> Path:
        projects, name = _projects_folder(self._options), f"{session_id or self.id}.jsonl"
        own = projects / self._project / name
        return own if own.exists() else next(projects.glob(f"*/{name}"), own)

    async def _load(self, session_id: str | None) -> list[Json]:
        if session_id is None:
            return []
        if self._store and (entries := await self._store.load(self._key(session_id))):
            return list(entries)
        return await self._load_file(session_id)

    async def _load_file(self, session_id: str) -> list[Json]:
        return await asyncio.to_thread(lambda: _transcript.read(self._file(session_id)))

    async def _latest(self) -> str | None:
        """Return the session that `continue_conversation` means: the working folder's latest, if it has any."""
        if self._store:
            times = {one["session_id"]: one["mtime"] for one in await self._store.list_sessions(self._project)}
        else:
            files = (_projects_folder(self._options) / self._project).glob("*.jsonl")
            times = {file.stem: file.stat().st_mtime_ns for file in files if not file.stem.startswith(_SCRATCH)}
        for name in sorted(filter(UUID.fullmatch, times), key=times.__getitem__, reverse=True):
            if any("parentUuid" in entry and not entry.get("isSidechain") for entry in await self._load(name)):
                return name
        return None


async def _append(store: sdk.SessionStore, key: sdk.SessionKey, entries: list[Json]) -> None:
    for pause in (*_RETRY_SECONDS, None):
        try:
            async with asyncio.timeout(_APPEND_SECONDS):
                await store.append(key, entries)
            return
        except Exception as error:
            if pause is None or isinstance(error, TimeoutError):  # One that has timed out may still land.
                raise
            await asyncio.sleep(pause)


def _derived(session_id: str, name: str) -> str:
    return str(uuid.uuid5(uuid.UUID(session_id), name))


def _projects_folder(options: sdk.ClaudeAgentOptions) -> Path:
    inherited = {**os.environ, **options.env}
    return Path(inherited.get("CLAUDE_CONFIG_DIR") or Path(inherited.get("HOME") or Path.home(), ".claude"), "projects")
