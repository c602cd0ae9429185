"""Renders tools as Python stubs. The model reads them, and the sandbox type-checks each snippet against them."""

import builtins
import keyword
import re
from collections.abc import Iterable, Mapping

from .._codec import Json
from .._tools.function import Function

_SCALAR_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_MODULES = {"asyncio", "datetime", "json", "math", "os", "random", "re", "sys", "time", "typing"}
_MAX_DEPTH = 8
HEADER = "from typing import Any, Literal, NotRequired, TypedDict\n"


def by_identifier(functions: Iterable[Function]) -> dict[str, Function]:
    """Give each tool a Python name that a snippet can call.

    A name that clashes with a keyword, a built-in or a module gets the suffix `_tool`, so that it can be called.
    """
    named: dict[str, Function] = {}
    for function in sorted(functions, key=lambda function: function.name):
        name = re.sub(r"\W|^(?=\d)", "_", function.name, flags=re.ASCII)
        while name in named or name in _MODULES or keyword.iskeyword(name) or hasattr(builtins, name):
            name += "_tool"
        named[name] = function
    return named


def positional_names(function: Function) -> list[str]:
    """Return a tool's parameter names in the order of its stub, which puts the required ones first."""
    names = [name for name in function.parameters.get("properties", {}) if _is_parameter_name(name)]
    return sorted(names, key=lambda name: name not in function.parameters.get("required", ()))


def render(functions: Mapping[str, Function], *, lenient: bool = False) -> str:
    """Return the stubs of these tools, with the `TypedDict` classes that they refer to.

    With `lenient`, every parameter that is not a scalar has the type `Any`. The type checker would reject many valid
    nested arguments, and the tool validates them anyway.
    """
    types = _TypeRenderer()
    stubs = [_render_stub(name, function, types, lenient) for name, function in functions.items()]
    return "\n\n".join([*types.classes.values(), *stubs])


def _render_stub(name: str, function: Function, types: "_TypeRenderer", lenient: bool) -> str:
    schema, parameters, notes = function.parameters, [], []
    properties = schema.get("properties", {})
    for key in positional_names(function):
        part = properties[key] if isinstance(properties[key], dict) else {}
        kind = (
            _SCALAR_TYPES.get(str(part.get("type")), "Any")
            if lenient
            else types.annotation(part, schema, f"{name}_{key}")
        )
        default = "" if key in schema.get("required", ()) else " = ..."
        parameters.append(f"{key}: {kind}{default}")
        notes += [f"{key}: {part['description']}"] if part.get("description") else []
    if schema.get("additionalProperties") or len(parameters) < len(properties):
        parameters.append("**more: Any")
    docstring = "" if lenient else "\n".join([function.description, *notes]).strip().replace("\n", "\n    ")
    returned = types.annotation(function.returns, function.returns, f"{name}_result")
    body = f'\n    """{docstring}"""' if docstring else " ..."
    return f"async def {name}({', '.join(parameters)}) -> {returned}:{body}"


class _TypeRenderer:
    """Turns JSON schemas into type annotations, and collects the `TypedDict` definitions that those need."""

    def __init__(self) -> None:
        self.classes: dict[str, str] = {}

    def annotation(self, schema: Json, root: Json, hint: str, depth: int = 0) -> str:
        """Return the annotation for `schema`. `root` holds its `$defs`, and `hint` names a class that has no title."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return "Any"
        if "$ref" in schema:
            key = schema["$ref"].rpartition("/")[2]
            # Leave this definition out of the nested lookups, so that a recursive schema ends in `Any`.
            others = {name: part for name, part in root.get("$defs", {}).items() if name != key}
            return self.annotation(root.get("$defs", {}).get(key), {"$defs": others}, key, depth + 1)
        kind, values = schema.get("type"), schema.get("enum") or [schema.get("const")]
        if all(isinstance(value, str | int) for value in values):
            return f"Literal[{', '.join(map(repr, values))}]"
        options = schema.get("anyOf") or schema.get("oneOf")
        if options or isinstance(kind, list):
            options = options or [{**schema, "type": one} for one in schema["type"]]
            return " | ".join(dict.fromkeys(self.annotation(option, root, hint, depth + 1) for option in options))
        if kind == "array":
            return f"list[{self.annotation(schema.get('items'), root, hint, depth + 1)}]"
        if kind == "object":
            return self._object_annotation(schema, root, hint, depth + 1)
        return _SCALAR_TYPES.get(str(kind), "Any")

    def _object_annotation(self, schema: Json, root: Json, hint: str, depth: int) -> str:
        properties = schema.get("properties")
        if not properties or not all(map(_is_parameter_name, properties)):
            values = None if properties else schema.get("additionalProperties")
            return f"dict[str, {self.annotation(values, root, hint, depth)}]"
        fields = ""
        for key, part in properties.items():
            kind = self.annotation(part, root, f"{hint}_{key}", depth)
            fields += f"\n    {key}: {kind if key in schema.get('required', ()) else f'NotRequired[{kind}]'}"
        words = re.findall(r"[A-Za-z][A-Za-z0-9]*", str(schema.get("title") or hint))
        name = "".join(word[0].upper() + word[1:] for word in words) + "Dict"
        while self.classes.setdefault(name, text := f"class {name}(TypedDict):{fields}") != text:
            name += "_"
        return name


def _is_parameter_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name != "more"
