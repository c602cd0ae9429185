"""The Responses API's calls of tools that are not functions.

A script asks for one as for a function. `Call("shell", action)`, `Call("local_shell", action)`,
`Call("apply_patch", operation)` and `Call("computer", {"actions": [...]})` need a tool of that type. A custom tool is
called by its name, with text. `Call("label.tool", args)` asks to approve a call of the hosted MCP server `label`.
"""

import json
from collections.abc import Sequence

from ._transcript import Transcript, parse_object
from ._types import Json

_ARGUMENTS = {"shell": "action", "local_shell": "action", "apply_patch": "operation"}
CALL_TYPES = {
    *("function_call", "custom_tool_call", "computer_call", "mcp_approval_request"),
    *(f"{kind}_call" for kind in _ARGUMENTS),
}


def call_item(name: str, args: str, ids: Json, tools: Sequence[Json]) -> Json:
    """The output item for a call, of the kind that the tools on offer give it."""
    common, (label, _, remote_name) = {**ids, "status": "completed"}, name.partition(".")
    for tool in tools:
        if tool["type"] == "custom" and tool["name"] == name:
            return {"type": "custom_tool_call", **common, "name": name, "input": args}
        if tool["type"] == name and name in _ARGUMENTS:
            return {"type": f"{name}_call", **common, _ARGUMENTS[name]: parse_object(args)}
        if tool["type"].startswith("computer") and name == "computer":
            return {"type": "computer_call", **common, "pending_safety_checks": [], **parse_object(args)}
        if tool["type"] == "mcp" and tool["server_label"] == label:
            call = {"server_label": label, "name": remote_name, "arguments": args}
            return {"type": "mcp_approval_request", "id": ids["id"], **call}
    return {"type": "function_call", **ids, "name": name, "arguments": args, "status": "completed"}


def read_item(item: Json, transcript: Transcript) -> None:
    """Report an item of the history, if it is such a call or its output."""
    match kind := item["type"]:
        case "custom_tool_call":
            transcript.call(item["call_id"], item["name"], {"input": item["input"]})
        case "computer_call":
            transcript.call(item["call_id"], "computer", {"actions": item.get("actions") or [item.get("action")]})
        case "mcp_approval_request":
            transcript.call(item["id"], f"{item['server_label']}.{item['name']}", parse_object(item["arguments"]))
        case "mcp_approval_response":
            text = "approved" if item["approve"] else f"denied: {item.get('reason')}"
            transcript.result(item["approval_request_id"], [text])
        case _ if kind in CALL_TYPES:
            name = kind.removesuffix("_call")
            transcript.call(item["call_id"], name, item[_ARGUMENTS[name]])
        case _ if kind.removesuffix("_output") in CALL_TYPES:
            output = item.get("output") or ""
            transcript.result(item["call_id"], [output if isinstance(output, str) else json.dumps(output)])
