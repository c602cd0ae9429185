"""Answer the requests at which ADK has paused, by waiting for a person as any other run does."""

import asyncio
from collections.abc import Iterable
from typing import Annotated, Any

import pydantic
from google.adk.events import Event
from google.genai import types

from flyteplugins.agents.core import ask_user, jsonable
from flyteplugins.agents.core.adapter import Call, Json, Outcome, approve

from . import _sdk
from ._scope import Scope
from ._steps import run_step

_CONFIRMATION = "adk_request_confirmation"
_INPUT = "adk_request_input"
# A node asks for its confirmation as for any other input, under an id that starts with this.
_NODE_CONFIRMATION = "wf_tool_confirmation:"


class _Confirmation(pydantic.BaseModel):
    confirmed: bool
    payload: Any = None


def requests_in(event: Event) -> list[types.FunctionCall]:
    waiting = event.long_running_tool_ids or ()
    return [call for call in event.get_function_calls() if call.name in (_CONFIRMATION, _INPUT) and call.id in waiting]


async def answers(scope: Scope, events: Iterable[Event], session: list[Event]) -> types.Content | None:
    """Wait for all the open requests in `events`, and return the message with which a client would answer them."""
    unanswered = _sdk.open_interrupts(session)
    found = {call.id: (event, call) for event in events for call in requests_in(event) if call.id in unanswered}
    if not found:
        return None
    # The requests of parallel branches come in any order, and may have new ids in each attempt.
    ordered = sorted(found.values(), key=lambda pair: (pair[0].branch or "", pair[0].node_info.path, pair[0].author))
    tasks = [asyncio.ensure_future(_answer(scope.within(scope.unique_names("wait")), call)) for _, call in ordered]
    try:
        return types.Content(role="user", parts=list(await asyncio.gather(*tasks)))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _answer(scope: Scope, request: types.FunctionCall) -> types.Part:
    args = jsonable(request.args or {})

    async def execute() -> Outcome:
        if request.name == _CONFIRMATION:
            call, asked = args["originalFunctionCall"], args.get("toolConfirmation", {})
            return await _confirmation(scope, call["name"], call.get("args", {}), asked.get("payload"))
        if (request.id or "").startswith(_NODE_CONFIRMATION):
            asked = args["payload"]
            return await _confirmation(scope, asked["tool_name"], asked["args"], asked.get("confirmation_payload"))
        return await _input(args)

    outcome = await run_step(scope, request.name or "", execute)
    assert outcome is not None
    response = types.FunctionResponse(id=request.id, name=request.name, response=outcome.value)
    return types.Part(function_response=response)


async def _confirmation(scope: Scope, tool: str, args: Json, payload: Json) -> Outcome:
    """A payload is a form for a person to fill in, so that is a question. A callback can only accept it as it is."""
    if payload is None or scope.run.options.approval_callback:
        verdict = await approve(Call("", tool, args), defaults=None if payload is None else {"payload": payload})
        answer = _Confirmation(confirmed=verdict.approved)
    else:
        call, form = Outcome(value=args).text, Outcome(value=payload).text
        answer = await ask_user(f"Confirm {tool}({call})? Its payload is {form}.", answer_type=_Confirmation)
    if answer.confirmed and answer.payload is None:
        answer.payload = payload
    return Outcome(value=answer.model_dump(exclude_none=True))


async def _input(args: Json) -> Outcome:
    prompt = args.get("message") or "The agent asks for input."
    if (payload := args.get("payload")) is not None:
        prompt += f"\n{Outcome(value=payload).text}"
    schema = args.get("response_schema") or {}
    answer_type = Annotated[Any, pydantic.WithJsonSchema(_inlined(schema, schema.get("$defs", {})))]
    answer = await ask_user(prompt, answer_type=answer_type)
    return Outcome(value=answer if isinstance(answer, dict) else {"result": answer})


def _inlined(schema: Json, definitions: dict[str, Json]) -> Json:
    """Replace a schema's references, which pydantic would not find. One that refers to itself accepts anything."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        name = reference.rpartition("/")[2]
        return _inlined(definitions.get(name, {}), {key: one for key, one in definitions.items() if key != name})
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
