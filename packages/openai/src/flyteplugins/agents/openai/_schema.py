"""Convert a tool's schema to OpenAI's strict form, where that is possible."""

import copy
from collections.abc import Iterator

from agents import UserError
from agents.strict_schema import ensure_strict_json_schema

from flyteplugins.agents.core.adapter import Json

_TYPED_BY = {"type", "anyOf", "$ref"}
_UNSUPPORTED = {"allOf", "not", "oneOf", "patternProperties", "prefixItems", "propertyNames", "uniqueItems"}
_FORMATS = {None, "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid"}


def strict_schema(schema: dict[str, Json]) -> dict[str, Json] | None:
    """Return the strict form of a schema, or `None` if a provider would refuse it or it would accept fewer values."""
    if not all(map(_allows_strict, _nodes(schema))):
        return None
    schema = copy.deepcopy(schema)
    # Strict mode makes every argument required, so the model passes null to leave one out.
    for name, node in schema["properties"].items():
        if name not in schema.get("required", ()) and {"type": "null"} not in node.get("anyOf", ()):
            default = f"Null means {node.pop('default')!r}." if "default" in node else ""
            description = f"{node.pop('description', '')} {default}".strip()
            schema["properties"][name] = {"anyOf": [node, {"type": "null"}], "description": description}
    for node in list(_nodes(schema)):
        node.pop("default", None)
    try:
        return ensure_strict_json_schema(schema)
    except UserError:
        return None


def _allows_strict(node: dict[str, Json]) -> bool:
    is_open = node.get("type") == "object" and ("properties" not in node or node.get("additionalProperties"))
    return (
        bool(node.keys() & _TYPED_BY) and not (is_open or node.keys() & _UNSUPPORTED) and node.get("format") in _FORMATS
    )


def _nodes(node: dict[str, Json]) -> Iterator[dict[str, Json]]:
    yield node
    children = [*node.get("$defs", {}).values(), *node.get("properties", {}).values(), *node.get("anyOf", ())]
    for child in [*children, node["items"]] if "items" in node else children:
        yield from _nodes(child)
