"""Read a run's final output, as text or as the type that was asked for."""

import json
from dataclasses import replace
from typing import Any

import pydantic
from claude_agent_sdk import ClaudeAgentOptions, ResultMessage

from flyteplugins.agents.core import ConfigError

from ._errors import BadAnswerError

_WRAPPER = "response"


class Output:
    def __init__(self, output_type: Any) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if output_type in (None, str):
            return
        try:
            self._adapter = pydantic.TypeAdapter(output_type)
            # The model hands its output over as a tool's arguments, and those are an object.
            self._wrapped = self._adapter.json_schema().get("type") != "object"
            if self._wrapped:
                fields: dict[str, Any] = {_WRAPPER: (output_type, ...)}
                self._adapter = pydantic.TypeAdapter(pydantic.create_model("Output", **fields))
        except pydantic.PydanticUserError as error:
            raise ConfigError(f"output_type= takes a type that has a JSON schema, not {output_type!r}.") from error

    def add_to(self, options: ClaudeAgentOptions) -> ClaudeAgentOptions:
        if self._adapter is None:
            return options
        if options.output_format:
            raise ConfigError("output_type= and output_format both say what the output is. Pass one of them.")
        return replace(options, output_format={"type": "json_schema", "schema": self._adapter.json_schema()})

    def read(self, result: ResultMessage, options: ClaudeAgentOptions) -> Any:
        if not options.output_format:
            return result.result or ""
        if result.structured_output is None:  # The CLI reports this as a success.
            if not result.num_turns:  # A hook rejected the prompt, and the result says why.
                raise BadAnswerError(
                    f"There is no structured output, as the model was not asked: {result.result}", vars(result)
                )
            raise BadAnswerError("The model ended without the structured output that was asked for.", vars(result))
        if self._adapter is None:
            return result.structured_output
        try:
            # Validate JSON text, because only then does a strict type accept a date or a tuple.
            value = self._adapter.validate_json(json.dumps(result.structured_output))
        except pydantic.ValidationError as error:
            raise BadAnswerError(f"The model's output is not valid: {error}", vars(result)) from error
        return getattr(value, _WRAPPER) if self._wrapped else value
