"""Merge what a retry's CLI wrote in its transcript with what earlier attempts have put in the session."""

import functools
from collections.abc import Container
from dataclasses import dataclass

from flyteplugins.agents.core.adapter import Json

from ._transcript import PROMPT, key, keys, leaf, names


@dataclass(frozen=True)
class Update:
    """How to bring a session up to date: keep its first `kept` entries, and then add `added`."""

    kept: int
    added: list[Json]


class Merge:
    """Compares a session with the entries that this attempt's CLI has written.

    Args:
        stored: The session's entries.
        start: Where the entries that were added since the run began start in `stored`. In a fork, that is all of them.
        written: The CLI's entries. If it has forked a session, they begin with the history that it copied.
        done: Where the latest response starts in `written`. The entries before it have been merged already.
    """

    def __init__(self, stored: list[Json], start: int, written: list[Json], done: int) -> None:
        self._stored, self._start, self._written, self._done = stored, start, written, done
        self._have, self._ours = [""] * start + keys(stored[start:]), keys(written)

    def update(self, history: Container[str], *, may_drop: bool, has_added: bool) -> Update | None:
        """Work out what the session lacks of the response. Returns `None` if it has the whole response.

        Args:
            history: The ids of the entries from before the run.
            may_drop: Whether the half of the response that a killed CLI left can be taken out. That is the cleaner way,
                since a CLI that is being killed invents results. Otherwise only what the session lacks is added.
            has_added: Whether the previous merge added to the session, so that it now ends with this attempt's entries.
        """
        if self._has_response(history):
            # Parallel calls end in any order, so a stored result does not show that what follows it is stored too.
            is_rest = has_added and not any(name.startswith(PROMPT) for name in self._ours[self._done :])
            return self._with_missing(self._done) if is_rest else None
        if may_drop and (kept := self._start_of_half()) is not None:
            return self._attached(kept, self._written[self._done :])
        return self._with_missing(self._end_of_shared())

    def _has_response(self, history: Container[str]) -> bool:
        # Before the run's first prompt, the CLI copies a fork's history and closes a turn that was left unfinished.
        prompts = (place for place, name in enumerate(self._ours) if name.startswith(PROMPT))
        first = next((place for place in prompts if self._written[place]["uuid"] not in history), len(self._ours))
        own = [name for name in self._ours[max(first, self._done) :] if name]
        needed = [name for name in own if not name.startswith(PROMPT)] or own[:1]
        return {*filter(None, self._ours[self._done : first]), *needed} <= set(self._have)

    def _start_of_half(self) -> int | None:
        """Return where the stored half of the response starts, or `None` if the session has gone on since."""
        stored, have = self._stored, self._have
        earlier, new = set(filter(None, self._ours[: self._done])), set(self._ours[self._done :])
        after = max((place + 1 for place, name in enumerate(have) if name in earlier), default=self._start)
        prompts = [place for place in range(after, len(have)) if have[place].startswith(PROMPT)]
        if not all(have[place] in new for place in prompts):
            return None
        # The first response includes whatever the CLI put in the conversation before the prompt.
        half = prompts if self._done else (place for place in range(after, len(have)) if "parentUuid" in stored[place])
        kept = min(half, default=len(stored))
        while kept > after and stored[kept - 1]["type"] == "queue-operation":
            kept -= 1
        return kept

    def _end_of_shared(self) -> int:
        """Return the place in the response from which the session and the CLI's entries differ."""
        end, have = self._done, set(self._have)
        for place in (place for place in range(self._done, len(self._ours)) if self._ours[place]):
            if self._ours[place] not in have:
                break
            end = place + 1
        return end

    @functools.cached_property
    def _stored_names(self) -> list[str]:
        return [""] * self._start + names(self._stored[self._start :])

    @functools.cached_property
    def _our_names(self) -> list[str]:
        return names(self._written)

    def _with_missing(self, first: int) -> Update:
        have = set(filter(None, self._stored_names))
        rest = zip(self._written[first:], self._our_names[first:], strict=True)
        update = self._attached(len(self._stored), [entry for entry, name in rest if name not in have])
        return Update(update.kept, _after_last_result(self._stored, update.added))

    def _attached(self, kept: int, added: list[Json]) -> Update:
        """Give an entry whose parent is left out the session's version of that parent, or else its last entry."""
        stored, last = self._stored[:kept], leaf(self._stored[:kept])
        known = {None, *(entry.get("uuid") for entry in (*stored, *added))}
        stored_ids = _ids_by_name(stored, self._stored_names[:kept])
        our_ids = _ids_by_name(self._written, self._our_names)
        same = {our_ids[name]: stored_ids[name] for name in our_ids.keys() & stored_ids.keys()}

        def attach(entry: Json) -> Json:
            parent = entry.get("parentUuid")
            return entry if parent in known else entry | {"parentUuid": same.get(entry["parentUuid"], last)}

        return Update(kept, list(map(attach, added)))


def _ids_by_name(entries: list[Json], their_names: list[str]) -> dict[str, str]:
    return {name: entry["uuid"] for entry, name in zip(entries, their_names, strict=True) if name}


def _after_last_result(stored: list[Json], added: list[Json]) -> list[Json]:
    """As in the CLI, have the conversation go on from the result of parallel calls that was stored last."""
    results, attached = list[str](), list[Json]()
    for place, entry in enumerate((*stored, *added)):
        if place >= len(stored):
            attached.append(entry | {"parentUuid": results[-1]} if entry.get("parentUuid") in results else entry)
        if "parentUuid" in entry:
            results = [*results, entry["uuid"]] if (key(entry) or "").startswith("result") else []
    return attached
