"""Makes a form from the JSON schema of a question's answer, and reads the answer from what was typed into it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jsonschema

from .._api import ConfigError, Wait
from .._inspect import answers
from .._text import shorten

Schema: TypeAlias = dict[str, Any]
# What a submitted form holds: the texts of each input, by its name.
Typed: TypeAlias = Mapping[str, Sequence[str]]

_BLANK: Any = object()
_DECIMAL = "x-decimal-bounds"
_DEEPEST = 5
_MOST_ITEMS = 100
_MOST_RADIOS = 4
_KINDS_BY_FORMAT = {"date": "date", "date-time": "datetime-local", "time": "time"}
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_PROBLEMS = {
    **{keyword: f"Enter a number that is {words} {{}}." for keyword, words in _BOUNDS.items()},
    "multipleOf": "Enter a multiple of {}.",
    "minLength": "This is too short. The fewest characters allowed is {}.",
    "maxLength": "This is too long. The most characters allowed is {}.",
    "minItems": "Give at least {}.",
    "maxItems": "Give at most {}.",
    "uniqueItems": "Give each item only once.",
    "pattern": "This must match the pattern {}",
    "format": "This is not a valid {}.",
}


@dataclass(kw_only=True)
class Field:
    """One input, or a group of them.

    Attributes:
        kind: "object", "list", "radio", "select", "checkbox", "text", "integer", "number", "json", or the type of an
            input for a date or a time.
        name: Its name in the form. It is made of positions, since a schema's keys may hold any text.
        key: Its place in its parent's value: a key, an index, or `None` for a list's blank item.
        options: The values to choose from. The form sends their positions.
        bounds: The limits of a Decimal. The form checks them itself, since the schema does not apply them to text.
        shape: For "json", the schema to show, since no inputs say what is wanted.
    """

    kind: str
    name: str
    label: str
    hint: str
    required: bool
    typed: Sequence[str]
    key: str | int | None = None
    options: list[Any] = field(default_factory=list)
    children: list["Field"] = field(default_factory=list)
    bounds: Schema = field(default_factory=dict)
    shape: str = ""
    can_grow: bool = False
    value: Any = _BLANK
    problem: str = ""

    @property
    def text(self) -> str:
        return self.typed[0].replace("\r\n", "\n") if self.typed else ""

    @property
    def is_blank(self) -> bool:
        return all(child.is_blank for child in self.children) and not self.text.strip()

    def walk(self) -> Iterator["Field"]:
        yield self
        for child in self.children:
            yield from child.walk()


class AnswerForm:
    """The fields for a question, filled with what was typed. If that has `add`, the list of that name gets an item."""

    def __init__(self, wait: Wait, typed: Typed | None = None) -> None:
        self._wait, self._typed = wait, typed or {}
        self._submitted_prefixes = {
            name[:at] for name in self._typed for at, c in enumerate(f"{name[:80]}.") if c == "."
        }
        self.root = self._field(wait.schema or {}, "answer", "Your answer", required=True, within=())

    def check(self) -> bool:
        """Work out `root.value`, and return whether it fits. If not, each field that is wrong has a `problem`."""
        _read(self.root)
        if self.root.value is _BLANK and not self.root.required:
            self.root.value = None
        if self.root.value is not _BLANK:
            try:
                for error in answers.errors(self._wait, self.root.value):
                    self._report(error)
            except ConfigError as error:
                self.root.problem = str(error)
            except RecursionError:
                self.root.problem = "This is nested too deeply."
        return not any(one.problem for one in self.root.walk())

    def _report(self, error: jsonschema.ValidationError) -> None:
        # An optional value that is wrong also fails for not being null, which is not worth showing.
        causes = [cause for cause in error.context or () if cause.relative_path or cause.validator != "type"]
        if len({cause.relative_schema_path[0] for cause in causes}) == 1:
            for cause in causes:
                self._report(cause)
            return
        place, path = self.root, list(error.absolute_path)
        while path and (child := next((one for one in place.children if one.key == path[0]), None)):
            place, path = child, path[1:]
        if error.validator in ("required", "minItems") and any(one.problem for one in place.walk()):
            return  # The value lacks only what was left out for being wrong.
        plain = _PROBLEMS.get(str(error.validator))
        problem = plain.format(error.validator_value) if plain else f"{shorten(error.message, 200)}."
        place.problem = place.problem or (f"At {'.'.join(map(str, path))}: {problem}" if path else problem)

    def _field(self, given: object, name: str, label: str, *, required: bool, within: tuple[str, ...]) -> Field:
        schema, nullable, within = self._resolve(given, within)
        items = self._resolve(schema.get("items"), within)[0]
        kind = _kind(schema, items) if name.count(".") <= _DEEPEST else "json"
        made = Field(
            kind=kind,
            name=name,
            label=label,
            hint=_hint(schema, kind),
            required=required and not nullable,
            typed=self._typed.get(name, ()),
            options=_options(items if kind == "checkbox" else schema),
            bounds=schema.get(_DECIMAL, {}),
        )
        if kind == "json":
            made.shape = self._shape(given)
        elif kind == "object":
            for position, (key, part) in enumerate(schema["properties"].items()):
                title = part.get("title") if isinstance(part, dict) else None
                title = title or key.replace("_", " ").capitalize()
                is_listed = key in schema.get("required", ())
                child = self._field(part, f"{name}.{position}", title, required=is_listed, within=within)
                child.key = key
                if is_listed and not child.required:
                    child.value = None
                made.children.append(child)
        elif kind == "list":
            most = min(schema.get("maxItems", _MOST_ITEMS), _MOST_ITEMS)
            shown = next((n for n in range(most) if f"{name}.{n}" not in self._submitted_prefixes), most)
            count = min(max(shown + (name in self._typed.get("add", ())), schema.get("minItems", 0), 1), most)
            made.can_grow = count < most
            made.children = [
                self._field(schema["items"], f"{name}.{n}", f"Item {n + 1}", required=True, within=within)
                for n in range(count)
            ]
        return made

    def _shape(self, given: object) -> str:
        if not isinstance(given, dict) or not given.keys() - {"title", "description", "default"}:
            return ""
        if '"$ref"' in json.dumps(given):
            given = given | {"$defs": (self._wait.schema or {}).get("$defs", {})}
        return json.dumps(given, indent=2, ensure_ascii=False)

    def _resolve(self, given: object, within: tuple[str, ...]) -> tuple[Schema, bool, tuple[str, ...]]:
        """Follow references, and take null out of a union. `within` has the references that lead here."""
        schema, nullable = dict(given) if isinstance(given, dict) else {}, False
        while True:
            if reference := schema.pop("$ref", None):
                target = (self._wait.schema or {}).get("$defs", {}).get(reference.removeprefix("#/$defs/"))
                if reference in within or not isinstance(target, dict):
                    return {}, nullable, within
                schema, within = target | schema, (*within, reference)
            elif union := schema.pop("anyOf", None):
                others = [one if isinstance(one, dict) else {} for one in union if one != {"type": "null"}]
                nullable |= len(others) < len(union)
                if len(others) == 1:
                    schema = others[0] | schema
                elif [one.get("type") for one in others] == ["number", "string"]:  # A Decimal, which text keeps exact.
                    bounds = {keyword: limit for keyword, limit in others[0].items() if keyword in _BOUNDS}
                    schema = (others[0] | {_DECIMAL: bounds} if bounds else others[1]) | schema
                else:
                    return schema, nullable, within
            else:
                return schema, nullable, within


def _options(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return list(schema.get("enum", [True, False] if schema.get("type") == "boolean" else []))


def _kind(schema: Schema, items: Schema) -> str:
    if options := _options(schema):
        return "radio" if len(options) <= _MOST_RADIOS else "select"
    match schema.get("type"):
        case "string":
            return _KINDS_BY_FORMAT.get(schema.get("format", ""), "text")
        case "integer" | "number" as kind:
            return str(kind)
        case "object" if schema.get("properties"):
            return "object"
        case "array" if items and "prefixItems" not in schema:
            return "checkbox" if "enum" in items else "list"
    return "json"


def _hint(schema: Schema, kind: str) -> str:
    parts = [schema.get("description", "")]
    if kind in ("integer", "number"):
        bounds = [f"{words} {schema[keyword]}" for keyword, words in _BOUNDS.items() if keyword in schema]
        parts.append(", ".join(["A whole number" if kind == "integer" else "A number", *bounds]) + ".")
    parts.append({"json": "Write this as JSON.", "datetime-local": "In UTC."}.get(kind, ""))
    if (default := schema.get("default")) not in (None, "", [], {}):
        shown = ("yes" if default else "no") if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
        parts.append(f"If left empty: {shown}.")
    return " ".join(filter(None, parts))


def _read(one: Field) -> None:
    """Set the `value` of a field and of those within it, or else their `problem`."""
    if one.is_blank and not one.required:
        return
    if one.kind == "object":
        for child in one.children:
            _read(child)
        one.value = {child.key: child.value for child in one.children if child.value is not _BLANK}
    elif one.kind == "list":
        one.value = []
        for child in one.children:
            if not child.is_blank:
                _read(child)
                if child.value is not _BLANK:
                    child.key = len(one.value)
                    one.value.append(child.value)
    elif one.kind == "checkbox":
        one.value = [option for position, option in enumerate(one.options) if str(position) in one.typed]
    elif one.is_blank:
        one.problem = "Choose one." if one.options else "Fill this in."
    else:
        try:
            one.value = _parse(one)
        except (ValueError, KeyError, RecursionError) as error:
            plain = {"integer": "Enter a whole number, such as 12.", "number": "Enter a number, such as 12.5."}
            one.problem = plain.get(one.kind, "Choose one." if one.options else f"This is not valid JSON: {error}.")
        else:
            if one.bounds:
                for beyond in jsonschema.Draft202012Validator(one.bounds).iter_errors(one.value):
                    one.problem = _PROBLEMS[str(beyond.validator)].format(beyond.validator_value)
                one.value = one.text.strip()


def _parse(one: Field) -> Any:
    match one.kind:
        case "radio" | "select":
            return {str(position): option for position, option in enumerate(one.options)}[one.text]
        case "integer":
            return int(one.text)
        case "number":
            return _finite(one.text)
        case "json":
            return json.loads(one.text, parse_constant=_finite, parse_float=_finite)
        case "datetime-local":
            return f"{one.text}Z"
    return one.text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{shorten(text, 40)} is not a finite number")
    return number
