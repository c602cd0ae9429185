"""Give a new CLI the permission mode and rules that the finished calls left behind.

An approval can change them for the rest of the session, and so does leaving plan mode. A replay skips those calls.
"""

from collections.abc import Iterable

from claude_agent_sdk import ClaudeAgentOptions

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Json

from . import _settings
from ._sdk import Control

_DIRECTORIES = "additionalDirectories"


class Grants:
    def __init__(self, options: ClaudeAgentOptions, control: Control) -> None:
        self._options = options
        self._control = control
        # By the update's destination, and the name of the list in the CLI's `permissions` setting.
        self._lists: dict[tuple[str, str], list[str]] = {}

    async def restore(self, updates: Iterable[Json]) -> None:
        """Apply updates that have the form of `PermissionUpdate.to_dict`."""
        for update in updates:
            if update["type"] == "setMode":
                # The CLI refuses a mode that the session may not have, as it did when the update was first given.
                await self._control.send({"subtype": "set_permission_mode", "mode": update["mode"]})
                continue
            self._add(update)
            settings = {"permissions": self._permissions()}
            if error := await self._control.send({"subtype": "apply_flag_settings", "settings": settings}):
                raise AgentError(
                    f"The CLI refused the permission rules that an earlier approval had set: {error}. "
                    "Use the CLI that comes with the SDK, or a new run_id=."
                )

    def _add(self, update: Json) -> None:
        key = update["destination"], update.get("behavior", _DIRECTORIES)
        given = update.get("directories") or list(map(_rule_text, update.get("rules", ())))
        others = [] if update["type"] == "replaceRules" else [x for x in self._lists.get(key, ()) if x not in given]
        self._lists[key] = others if update["type"].startswith("remove") else others + given

    def _permissions(self) -> Json:
        """Return the whole `permissions` setting, which replaces that of the `settings` option."""
        permissions = dict(_settings.of_option(self._options).get("permissions") or {})
        for (_, name), entries in self._lists.items():
            permissions[name] = [*permissions.get(name, ()), *entries]
        return permissions


def _rule_text(rule: Json) -> str:
    content = (rule.get("ruleContent") or "").translate({ord(special): f"\\{special}" for special in "\\()"})
    return f"{rule['toolName']}({content})" if content else str(rule["toolName"])
