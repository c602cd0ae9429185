"""What OpenAI's two wires share: strict schemas and the shape of an error."""

from collections.abc import Iterator

from ._types import Failure, Json
from ._wire import Wire


class OpenAIWire(Wire):
    def error(self, failure: Failure) -> Json:
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(failure.status)
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}

    def read_function(self, function: Json) -> None:
        schema = function.get("parameters") or {}
        self.transcript.tool(function["name"], schema)
        if function.get("strict") and schema:
            self._check_strict(f"function {function['name']!r}", schema)

    def read_format(self, output_format: Json) -> None:
        if output_format.get("strict"):
            self._check_strict(f"response format {output_format.get('name')!r}", output_format["schema"])

    def _check_strict(self, owner: str, schema: Json) -> None:
        for fault in _strict_faults(schema, "#"):
            self.transcript.refuse(f"Invalid schema for {owner}: {fault}.")


def _strict_faults(node: Json | bool, path: str) -> Iterator[str]:
    if isinstance(node, bool) or not node.keys() & {"type", "$ref", "anyOf"}:
        yield f"{path} must have a 'type' key"
        return
    declared = node.get("type")
    types = declared if isinstance(declared, list) else [declared]
    if "object" in types:
        if node.get("additionalProperties") is not False:
            yield f"{path} must set 'additionalProperties' to false"
        if odd := set(node.get("properties", ())) ^ set(node.get("required", ())):
            yield f"'required' in {path} must list exactly its properties, but differs in {sorted(odd)}"
    if "array" in types:
        yield from _strict_faults(node.get("items", {}), f"{path}/items")
    for keyword in ("properties", "$defs", "definitions"):
        for name, child in node.get(keyword, {}).items():
            yield from _strict_faults(child, f"{path}/{keyword}/{name}")
    for index, child in enumerate(node.get("anyOf", ())):
        yield from _strict_faults(child, f"{path}/anyOf/{index}")
