"""Record and restore what a tool changes through its context: state, artifacts and control flow."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.adk.auth import AuthCredential
from google.adk.events import EventActions
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.adapter import Json, Outcome, to_json

from . import _codec, _sdk

_RECORDED_SEPARATELY = {"state_delta", "artifact_delta"}
_SAVED = "_flyte_saved"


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
    """The effects of one tool call."""

    def __init__(self, tool: str, context: ToolContext, writes: StateWrites) -> None:
        self._tool = tool
        self._context = context
        self._writes = writes
        self._saved: list[Json] = []

    @contextlib.contextmanager
    def tracking_artifacts(self) -> Iterator[None]:
        """Track the artifacts that the tool saves, including those of any agent that it runs."""
        save = self._context.save_artifact

        async def save_artifact(
            filename: str, artifact: types.Part, custom_metadata: dict[str, Any] | None = None
        ) -> int:
            version = await save(filename, artifact, custom_metadata)
            self._saved.append([filename, version, _codec.tagged(artifact), custom_metadata])
            return version

        vars(self._context).update({"save_artifact": save_artifact, _SAVED: self._saved})
        try:
            yield
        finally:
            del vars(self._context)["save_artifact"], vars(self._context)[_SAVED]

    def capture(self) -> Json:
        actions, session = self._context.actions, self._context.session.state
        order, state, overtaken = self._writes.clock + 1, {}, []
        for key, value in list(actions.state_delta.items()):
            if isinstance(value, AuthCredential):
                continue
            state[key] = self._storable(key, value)
            if session.get(key) is value:
                self._writes.register(key, value, order)
            else:
                overtaken.append(key)
        effects = {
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
                "artifact metadata to JSON values, dataclasses and pydantic models. The call did run, so a retry stops "
                'here and does not repeat it; on_drift="rerun" runs it again.'
            ) from error
