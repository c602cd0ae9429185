"""Find how a retry's request differs from the recorded one."""

import functools
import marshal
from collections.abc import Iterable, Mapping
from typing import Any

from .._codec import Json, digest
from .steps import Call, Prompt

_MARSHAL_WITHOUT_REFERENCES = 2  # In this version of its format, the bytes depend on the value alone.


def configuration(prompt: Prompt, tool_params: Mapping[str, set[str]]) -> dict[str, Json]:
    """Return the model's name, and a digest of each part of a request that is not a message."""
    params = {"params": {name: sorted(digests) for name, digests in tool_params.items()}} if tool_params else {}
    return params | {
        "model": prompt.model,
        "instructions": digest(prompt.instructions),
        "settings": digest(prompt.settings),
        "tools": {name: _tool_digest(definition) for name, definition in prompt.tools.items()},
    }


def _tool_digest(definition: Any) -> str:
    """A definition seldom changes between turns, and `marshal` shows that in a small part of a digest's time."""
    try:
        return _digest_of_marshalled(marshal.dumps(definition, _MARSHAL_WITHOUT_REFERENCES))
    except ValueError:  # It holds more than built-in types.
        return digest(definition)


@functools.lru_cache(maxsize=1024)
def _digest_of_marshalled(definition: bytes) -> str:
    return digest(marshal.loads(definition))


def new_messages(prompt: Prompt, seen: int) -> str:
    """A digest of the messages after the first `seen`, or of them all if the history was trimmed or is a delta."""
    messages = prompt.messages[seen:] if len(prompt.messages) > seen else prompt.messages
    return digest([prompt.normalise(message) for message in messages])


def changes(recorded: dict[str, Json], current: dict[str, Json]) -> list[str]:
    """What differs between two configurations, in words."""
    found = []
    if recorded["model"] != current["model"]:
        found.append(f"the model (was {recorded['model']!r}, is {current['model']!r})")
    found += [f"the {part}" for part in ("instructions", "settings") if recorded[part] != current[part]]
    before, after = recorded["tools"], current["tools"]
    for name in sorted(before.keys() | after.keys()):
        if name not in before or name not in after:
            found.append(f"the tool `{name}` ({'added' if name in after else 'removed'})")
        elif before[name] != after[name]:
            found.append(f"the schema or description of the tool `{name}`")
    return found + [f"the params of the tool `{name}`" for name in other_params(recorded, current)]


def other_params(recorded: dict[str, Json], current: dict[str, Json]) -> list[str]:
    """The tools whose `params` have changed."""
    before, after = recorded.get("params", {}), current.get("params", {})
    return sorted(name for name in before.keys() & after.keys() if set(before[name]).isdisjoint(after[name]))


def lost_tools(calls: Iterable[Call], recorded: dict[str, Json], current: dict[str, Json]) -> list[str]:
    """The tools that a recorded turn called and that are gone. A name that the model made up is not one."""
    return sorted({call.name for call in calls} & recorded["tools"].keys() - current["tools"].keys())
