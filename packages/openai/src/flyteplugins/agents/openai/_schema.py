"""A tool's schema in OpenAI's strict form, where it has one."""

import copy
from collections.abc import Iterator

from agents import UserError
from agents.strict_schema import ensure_strict_json_schema

from flyteplugins.agents.core.adapter import Json

_TYPED_BY = {"type", "anyOf", "$ref"}
_UNSUPPORTED = {"allOf", "not", "oneOf", "patternProperties", "prefixItems", "propertyNames", "uniqueItems"}
_FORMATS = {None, "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid"}


def strict_schema(schema: dict[str, Json]) -> dict[str, Json] | None:
    """The strict form of a schema, or `None` if a provider would refuse it or it would take fewer values."""
    if not all(map(_fits, _nodes(schema))):
        return None
    schema = copy.deepcopy(schema)
    # Strict makes every argument required, so null stands for leaving one out.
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


def _fits(node: dict[str, Json]) -> bool:
    is_open = node.get("type") == "object" and ("properties" not in node or node.get("additionalProperties"))
    return (
        bool(node.keys() & _TYPED_BY) and not (is_open or node.keys() & _UNSUPPORTED) and node.get("format") in _FORMATS
    )


def _nodes(node: dict[str, Json]) -> Iterator[dict[str, Json]]:
    yield node
    children = [*node.get("$defs", {}).values(), *node.get("properties", {}).values(), *node.get("anyOf", ())]
    for child in [*children, node["items"]] if "items" in node else children:
        yield from _nodes(child)
