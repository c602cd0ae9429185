"""Keep the ids and times that a `default_factory` made the same in a later attempt, where a record has them."""

from collections.abc import Mapping
from typing import Any

from .._codec import Json, jsonable, snapshot
from .._text import logger, printable
from .._values.generated import differences
from .._values.plain import is_plain
from .._values.sets import with_sorted_set
from .._values.shape import holds_iterator, replaced, shown
from .attempt import Attempt
from .scope import current_call
from .steps import Call


def restore_output(attempt: Attempt, output: object) -> None:
    """Give a finished run's typed output, in place, the generated values that it had when the run first finished."""
    recorded = attempt.state.output
    if not attempt.state.finished or recorded is None or is_plain(output):
        return
    found = differences(output, snapshot(output), recorded)
    for difference in found:
        if difference.restore:
            difference.restore()
    if others := [f"`{one.path}`" for one in found if one.path and not one.restore]:
        logger.warning(
            "Run %r has finished, but its output type now gives another value for %s. For an id or a time that must "
            "stay the same in a replay, use a default_factory.",
            attempt.run_id,
            printable(", ".join(others[:5])),
        )


def as_shown(call: Call, validated: Any, schema: Mapping[str, Json] | None = None) -> Call:
    """Return `call` with the JSON of the arguments that the SDK has validated, to report it or to `approve` it.

    Within a call that an earlier attempt asked approval for, `validated` first gets back, in place, what a
    `default_factory` made then. The decision therefore still applies, and the tool runs with what was shown.

    Args:
        call: The call as the model made it. Its own arguments stay if `validated` holds an iterator, since reading
            that would leave nothing for the tool.
        validated: What the tool is about to get, by parameter.
        schema: The JSON schema of the tool's parameters.
    """
    if not is_plain(validated) and holds_iterator(validated):
        return call if call.args else Call(call.id, call.name, shown(validated))
    scope, now = current_call.get(), _to_json(validated)
    asked = scope.attempt.state.approvals.get(scope.address.path, {}) if scope and scope.attempt else {}
    for request in reversed([one.request for one in asked.values() if one.request.tool == call.name]):
        found = differences(validated, now, request.args, generated=_generated_parameters(schema or {}))
        if all(restores := [one.restore for one in found]):
            for restore in filter(None, restores):
                restore()
            return Call(call.id, call.name, _to_json(validated))
    return Call(call.id, call.name, now)


def _to_json(validated: object) -> Json:
    return jsonable(validated if is_plain(validated) else replaced(validated, with_sorted_set))


def _generated_parameters(schema: Mapping[str, Json]) -> list[str]:
    """Pydantic leaves a default out of the schema if a factory makes it."""
    required = schema.get("required", ())
    return [name for name, one in schema.get("properties", {}).items() if name not in required and "default" not in one]
