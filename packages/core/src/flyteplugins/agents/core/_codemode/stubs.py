"""Tools as Python stubs, for the model to read and for the sandbox to check a snippet against."""

import builtins
import keyword
import re
from collections.abc import Iterable, Mapping

from .._codec import Json
from .._tools.function import Function

_PLAIN = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_MODULES = {"asyncio", "datetime", "json", "math", "os", "random", "re", "sys", "time", "typing"}
_DEEPEST = 8
HEADER = "from typing import Any, Literal, NotRequired, TypedDict\n"


def by_identifier(functions: Iterable[Function]) -> dict[str, Function]:
    """Names that a snippet can call. The sandbox would never call a tool that is named like a built-in."""
    named: dict[str, Function] = {}
    for function in sorted(functions, key=lambda function: function.name):
        name = re.sub(r"\W|^(?=\d)", "_", function.name, flags=re.ASCII)
        while name in named or name in _MODULES or keyword.iskeyword(name) or hasattr(builtins, name):
            name += "_tool"
        named[name] = function
    return named


def positional(function: Function) -> list[str]:
    """A function's parameters in the order of its stub: the required ones first."""
    names = [name for name in function.parameters.get("properties", {}) if _is_name(name)]
    return sorted(names, key=lambda name: name not in function.parameters.get("required", ()))


def render(functions: Mapping[str, Function], *, lenient: bool = False) -> str:
    """`lenient` stubs leave nested arguments to the tool's own validation: a checker refuses many that are right."""
    types = _Types()
    stubs = [_stub(name, function, types, lenient) for name, function in functions.items()]
    return "\n\n".join([*types.classes.values(), *stubs])


def _stub(name: str, function: Function, types: "_Types", lenient: bool) -> str:
    schema, parameters, notes = function.parameters, [], []
    properties = schema.get("properties", {})
    for key in positional(function):
        part = properties[key] if isinstance(properties[key], dict) else {}
        kind = _PLAIN.get(str(part.get("type")), "Any") if lenient else types.name(part, schema, f"{name}_{key}")
        default = "" if key in schema.get("required", ()) else " = ..."
        parameters.append(f"{key}: {kind}{default}")
        notes += [f"{key}: {part['description']}"] if part.get("description") else []
    if schema.get("additionalProperties") or len(parameters) < len(properties):
        parameters.append("**more: Any")
    about = "" if lenient else "\n".join([function.description, *notes]).strip().replace("\n", "\n    ")
    returned = types.name(function.returns, function.returns, f"{name}_result")
    body = f'\n    """{about}"""' if about else " ..."
    return f"async def {name}({', '.join(parameters)}) -> {returned}:{body}"


class _Types:
    def __init__(self) -> None:
        self.classes: dict[str, str] = {}

    def name(self, schema: Json, root: Json, hint: str, depth: int = 0) -> str:
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return "Any"
        if "$ref" in schema:
            key = schema["$ref"].rpartition("/")[2]
            others = {name: part for name, part in root.get("$defs", {}).items() if name != key}  # Against cycles.
            return self.name(root.get("$defs", {}).get(key), {"$defs": others}, key, depth + 1)
        kind, values = schema.get("type"), schema.get("enum") or [schema.get("const")]
        if all(isinstance(value, str | int) for value in values):
            return f"Literal[{', '.join(map(repr, values))}]"
        options = schema.get("anyOf") or schema.get("oneOf")
        if options or isinstance(kind, list):
            options = options or [{**schema, "type": one} for one in schema["type"]]
            return " | ".join(dict.fromkeys(self.name(option, root, hint, depth + 1) for option in options))
        if kind == "array":
            return f"list[{self.name(schema.get('items'), root, hint, depth + 1)}]"
        if kind == "object":
            return self._object(schema, root, hint, depth + 1)
        return _PLAIN.get(str(kind), "Any")

    def _object(self, schema: Json, root: Json, hint: str, depth: int) -> str:
        properties = schema.get("properties")
        if not properties or not all(map(_is_name, properties)):
            return (
                f"dict[str, {self.name(None if properties else schema.get('additionalProperties'), root, hint, depth)}]"
            )
        fields = ""
        for key, part in properties.items():
            kind = self.name(part, root, f"{hint}_{key}", depth)
            fields += f"\n    {key}: {kind if key in schema.get('required', ()) else f'NotRequired[{kind}]'}"
        words = re.findall(r"[A-Za-z][A-Za-z0-9]*", str(schema.get("title") or hint))
        name = "".join(word[0].upper() + word[1:] for word in words) + "Dict"
        while self.classes.setdefault(name, text := f"class {name}(TypedDict):{fields}") != text:
            name += "_"
        return name


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name != "more"
