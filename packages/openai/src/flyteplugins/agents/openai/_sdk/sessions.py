"""Stand between the SDK's runner and a session, which talk through more than the `Session` protocol."""

from collections.abc import Awaitable, Callable
from typing import Any

from flyteplugins.agents.core.adapter import private_names

with private_names("openai-agents", adapter="openai") as require:
    from agents import OpenAIResponsesCompactionSession, RunContextWrapper, Session
    from agents.memory.session import _call_session_method, _current_history_window, _get_session_wrapper

    require(OpenAIResponsesCompactionSession, "_add_items_with_generation", "_defer_compaction", "_response_id")


class SessionProxy:
    """Passes for `session` with the SDK, and forwards whatever a subclass does not define.

    Attributes:
        is_current: Whether the latest write reached the session, as opposed to being skipped in a replay.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.is_current = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # The runner treats some classes of session in their own way.
        return type(self.session)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.session, name)  # The runner also tells sessions apart by the methods that they have.
        own = {
            "run_compaction": self.compact,
            "_add_items_with_generation": self._add_unless_skipped,
            "_defer_compaction": self._defer_unless_skipped,
        }
        return own.get(name, found)

    async def compact(self, args: Any = None, *, wrapper: RunContextWrapper[Any] | None = None) -> None:
        """Stands for `run_compaction`, if the session has that."""
        await _call_session_method(self.session.run_compaction, args, wrapper=wrapper)  # type: ignore[attr-defined]

    async def call(self, method: str, *args: object, wrapper: RunContextWrapper[Any] | None, **keywords: object) -> Any:
        """Call a method of the session, with the run's context if the session takes one."""
        wrapper = _get_session_wrapper(self.session, wrapper)
        return await _call_session_method(getattr(self.session, method), *args, wrapper=wrapper, **keywords)

    async def read_history(self, limit: int | None, wrapper: RunContextWrapper[Any] | None) -> dict[str, Any]:
        """Read the history for a run. The result is JSON, from which `give_history` answers the runner."""
        if window := _current_history_window.get():
            window.reader = self.session.get_items
        items = await self.call("get_items", wrapper=wrapper, **({} if limit is None else {"limit": limit}))
        return {"items": items, "window": window and window.limit}

    def give_history(self, history: dict[str, Any]) -> Any:
        if window := _current_history_window.get():
            window.limit = history["window"]
        return history["items"]

    def note_response(self, response_id: str | None) -> None:
        """Tell a compacting session of a replayed response, from which a later compaction may start."""
        if response_id and isinstance(self.session, OpenAIResponsesCompactionSession):
            self.session._response_id = response_id

    async def _add_unless_skipped(self, write: Callable[[], Awaitable[None]], *, expected_generation: Any) -> Any:
        # The session counts its writes, and refuses to compact after one that it has missed.
        session: Any = self.session
        generation = await session._add_items_with_generation(write, expected_generation=expected_generation)
        return generation if self.is_current else expected_generation

    async def _defer_unless_skipped(
        self, *args: Any, wrapper: RunContextWrapper[Any] | None = None, **keywords: Any
    ) -> None:
        if self.is_current:
            await self.call("_defer_compaction", *args, wrapper=wrapper, **keywords)
