"""Take a run's turns, and give the SDK the tools that a replayed turn had when it was recorded."""

import copy
from collections.abc import Awaitable, Callable
from typing import Any

import agents
from agents import FunctionTool, Handoff

from flyteplugins.agents.core import DriftError
from flyteplugins.agents.core.adapter import Answer, Call, Json, Run

from . import _codec, _sdk
from ._session_edits import SessionEdits
from ._stale import StaleItems


class Turns:
    """The turns of one run, whichever agent takes them.

    Attributes:
        agent: The agent whose turn it is. It also has the tools and handoffs that are switched off.
        pauses: Whether a call that needs approval ends the run with an interruption, and does not wait at the gate.
        session: Watches the run's session, if it has one, for what tools do to it.
        envelope: The recorded fields of the latest streamed response, apart from its output and usage.
    """

    def __init__(self, run: Run, record_tool: Callable[[agents.Tool], agents.Tool], *, pauses: bool) -> None:
        self.run = run
        self.pauses = pauses
        self.stale = StaleItems()
        self.agent: agents.Agent[Any] | None = None
        self.session: SessionEdits | None = None
        self.envelope: dict[str, Json] = {}
        self._record_tool = record_tool
        self._latest = Answer(payload=None)

    async def take(self, model: str, request: dict[str, Any], ask: Callable[[], Awaitable[Answer]]) -> Answer:
        """Take the next turn. This may change the request's lists of tools and handoffs, where the SDK finds calls."""
        prompt, branch = _codec.to_prompt(model, request), self.run.branch()
        self._latest = await branch.turn(prompt, ask)
        self.envelope |= self._latest.payload.get("envelope", {})
        gone, unknown = branch.tool_changes(prompt.tools)
        if unknown:
            tools, handoffs = request["tools"], request["handoffs"]
            tools[:] = [t for t in tools if not (isinstance(t, FunctionTool) and t.qualified_name in unknown)]
            handoffs[:] = [handoff for handoff in handoffs if handoff.tool_name not in unknown]
        for stand_in in map(self._stand_in, gone):
            request["handoffs" if isinstance(stand_in, Handoff) else "tools"].append(stand_in)
        return self._latest

    def asked_for(self, call_id: str) -> Call:
        return self.run.branch().asked_for(call_id) or Call(call_id, "", {})

    def first_call_to(self, name: str) -> Call:
        return next((call for call in self._latest.calls if call.name == name), Call("", name, {}))

    async def wait_for_guardrails(self) -> None:
        """Call this before acting on a turn. A parallel guardrail races the model, and always loses to a replay."""
        if self._latest.replayed:
            await _sdk.wait_for_input_guardrails()

    def _stand_in(self, name: str) -> agents.Tool | Handoff[Any, Any]:
        """Return a tool or handoff with which the SDK can replay a call. The model is never offered it."""
        assert self.agent is not None
        for handoff in self.agent.handoffs:
            if isinstance(handoff, Handoff) and handoff.tool_name == name:
                return handoff
        for tool in self.agent.tools:
            if isinstance(tool, FunctionTool) and tool.qualified_name == name:
                return copy.copy(tool)  # The SDK asks again whether the agent's own object is enabled.
        error = DriftError(
            f"Run {self.run.id!r} called `{name}`, which the agent no longer has. "
            'Put it back, or pass on_drift="rerun" to ask the model again.'
        )
        decision = self.run.branch().before_call(self.first_call_to(name), name).recorded
        functions = (item for item in self._latest.payload["output"] if item.get("type") == "function_call")
        is_function = any(_codec.to_call(item).name == name for item in functions)
        was_called = any(call.name == name for call in self._latest.calls)
        if (decision and decision.action.startswith("hand off")) or (was_called and not is_function):
            raise error

        async def removed(context: object, arguments: str) -> str:
            raise error

        namespace, _, short = name.rpartition(".")
        made = FunctionTool(short, "", {}, removed, strict_json_schema=False)
        return self._record_tool(
            agents.tool_namespace(name=namespace, description=name, tools=[made])[0] if namespace else made
        )
