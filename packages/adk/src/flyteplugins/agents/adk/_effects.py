"""Record and restore what a tool changes through its context: state, artifacts and control flow."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.adk.auth import AuthCredential
from google.adk.events import EventActions
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.adapter import Json, Outcome, to_json

from . import _artifacts, _codec, _sdk

logger = logging.getLogger("flyteplugins.agents")

_RECORDED_SEPARATELY = {"state_delta", "artifact_delta"}
_SAVED = "_flyte_saved"
_EDITED = "_flyte_edited"


@dataclass
class StateWrites:
    """The order in which tools wrote to the session's state, which a replay would otherwise change."""

    clock: int = 0
    latest: dict[str, tuple[int, object]] = field(default_factory=dict)

    def register(self, key: str, value: object, order: int) -> bool:
        """Register a write, and return whether it is the newest so far for its key."""
        self.clock = max(self.clock, order)
        if order < self.latest.get(key, (0, None))[0]:
            return False
        self.latest[key] = order, value
        return True


class Effects:
    """The effects of one tool call. With `may_omit_state`, state that cannot be stored is left out of its record."""

    def __init__(self, tool: str, context: ToolContext, writes: StateWrites, *, may_omit_state: bool = False) -> None:
        self._tool = tool
        self._may_omit_state = may_omit_state
        self._context = context
        self._writes = writes
        self._saved: list[Json] = []
        # By state key: the object that the tool was handed, and its JSON at that moment.
        self._read: dict[str, tuple[object, Json]] = {}
        self._set_by_callbacks: set[str] = set()
        # In code mode, the state keys that the snippet's calls have edited in place.
        self._edited_inside: set[str] = set()

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """Track the state that the tool reads, and the artifacts that it or any agent that it runs saves."""
        for key, value in self._context.actions.state_delta.items():
            self._set_by_callbacks.add(key)
            self._note_read(key, value)
        _sdk.watch_reads(self._context.state, self._note_read)
        save = self._context.save_artifact

        async def save_artifact(
            filename: str, artifact: types.Part, custom_metadata: dict[str, Any] | None = None
        ) -> int:
            version = await save(filename, artifact, custom_metadata)
            self._saved.append([filename, version, _codec.tagged(artifact), custom_metadata])
            return version

        vars(self._context).update({"save_artifact": save_artifact, _SAVED: self._saved, _EDITED: self._edited_inside})
        try:
            yield
        finally:
            del vars(self._context)["save_artifact"], vars(self._context)[_SAVED], vars(self._context)[_EDITED]

    def _note_read(self, key: str, value: object) -> None:
        if key not in self._read:
            self._read[key] = value, _contents(value)

    def _is_as_read(self, key: str, value: object) -> bool:
        return value is self._read[key][0] and _contents(value) == self._read[key][1]

    def _edits_in_place(self, order: int) -> dict[str, Json]:
        """ADK stores no edit to a model, a set or a list with a date in it, but the rest of the run sees that edit."""
        edits, delta, session = {}, self._context.actions.state_delta, self._context.session.state
        for key, (value, _) in self._read.items():
            is_held = key not in delta and session.get(key) is value and not isinstance(value, AuthCredential)
            if is_held and not self._is_as_read(key, value):
                try:
                    edits[key] = self._storable(key, value)
                except UnstorableResultError:
                    message = "`%s` edited the state key %r in place. It cannot be stored, so a replay loses that edit."
                    if not self._may_omit_state:
                        logger.warning(message, self._tool, key)
                else:
                    self._writes.register(key, value, order)
        for key in sorted(self._edited_inside - delta.keys()):
            edits[key] = self._storable(key, session[key])
            self._writes.register(key, session[key], order)
        return edits

    def capture(self) -> Json:
        actions, session = self._context.actions, self._context.session.state
        order, state, overtaken = self._writes.clock + 1, {}, []
        for key, value in list(actions.state_delta.items()):
            # A callback runs again in a replay, and may have put a client or a token there.
            if isinstance(value, AuthCredential) or (key in self._set_by_callbacks and self._is_as_read(key, value)):
                continue
            try:
                state[key] = self._storable(key, value)
            except UnstorableResultError:
                if self._may_omit_state:
                    continue
                raise
            if session.get(key) is value:
                self._writes.register(key, value, order)
            else:
                overtaken.append(key)
        edits = self._edits_in_place(order)
        effects = {
            "edits": edits and {"values": edits, "order": order},
            "state": state and {"values": state, "order": order, "overtaken": overtaken},
            "artifacts": self._storable("artifacts", self._saved, tag=False),
            "actions": actions.model_dump(mode="json", exclude=_RECORDED_SEPARATELY, exclude_defaults=True),
        }
        return {name: value for name, value in effects.items() if value} or None

    async def restore(self, effects: Json) -> None:
        actions = self._context.actions
        if state := effects.get("state"):
            for key, stored in state["values"].items():
                actions.state_delta[key] = value = _codec.untagged(stored)
                if key not in state["overtaken"] and self._writes.register(key, value, state["order"]):
                    self._context.session.state[key] = value
        if edits := effects.get("edits"):
            for key, stored in edits["values"].items():
                if self._writes.register(key, value := _codec.untagged(stored), edits["order"]):
                    self._context.session.state[key] = value
                    vars(self._context).get(_EDITED, set()).add(key)
                    if key in actions.state_delta:  # An earlier call of the same snippet set it.
                        actions.state_delta[key] = value
        recorded = _codec.load(EventActions, effects.get("actions", {}))
        for name in recorded.model_fields_set:
            setattr(actions, name, getattr(recorded, name))
        for saved in effects.get("artifacts", ()):
            await self._restore_artifact(saved)

    async def _restore_artifact(self, saved: Json) -> None:
        """Save an artifact again, but only if the service has lost it, as an in-memory service does in a crash."""
        filename, version, artifact, metadata = saved
        invocation = _sdk.invocation(self._context)
        service, session = invocation.artifact_service, invocation.session
        if service is None or version not in await service.list_versions(
            app_name=session.app_name, user_id=session.user_id, session_id=session.id, filename=filename
        ):
            with _artifacts.saved_from(None):
                await self._context.save_artifact(filename, _codec.untagged(artifact), metadata)
            return
        for context in _sdk.artifact_route(self._context):
            context.actions.artifact_delta[filename] = version
            vars(context).get(_SAVED, []).append(saved)

    def _storable(self, key: str, value: object, *, tag: bool = True) -> Json:
        try:
            with Outcome.reading(self._tool, value):
                if tag:
                    return _codec.tagged(value, f"the state key {key!r}, which `{self._tool}` set,")
                return to_json(value)
        except UnstorableResultError as error:
            cause = error.__cause__
            kind = cause if isinstance(cause, TypeError) else type(value).__qualname__
            raise UnstorableResultError(
                f"`{self._tool}` put a `{kind}` under {key!r} in its context, which cannot be stored. Keep state and "
                "artifact metadata to JSON values, dataclasses and pydantic models. A tool that only loads state can "
                'have tool(..., on_replay="rerun"), and one whose state may be lost on_replay="skip". The call did '
                'run, so a retry stops here and does not repeat it; on_drift="rerun" runs it again.'
            ) from error


def _contents(value: object) -> Json:
    """A copy of any value's JSON. Taking it consumes nothing."""
    return Outcome.unrecorded(value).value
