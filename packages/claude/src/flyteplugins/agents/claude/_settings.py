"""Work out the CLI's effective environment. Its settings files override the process's variables."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import Json


def environment(options: ClaudeAgentOptions) -> dict[str, str]:
    return {**os.environ, **options.env, **variables(options)}


def is_on(environment: Mapping[str, str], name: str) -> bool:
    """Whether the CLI takes a variable as true."""
    return environment.get(name, "").strip().lower() in ("1", "true", "yes", "on")


def variables(options: ClaudeAgentOptions) -> dict[str, str]:
    """Return the environment variables that the CLI's settings define."""
    found: dict[str, str] = {}
    for settings in (*map(_read, _files(options)), of_option(options)):
        if isinstance(given := settings.get("env"), Mapping):
            found |= {name: str(value) for name, value in given.items()}
    return found


def inline(options: ClaudeAgentOptions) -> dict[str, Json] | None:
    """The `settings` option as an object, or `None` if it names a file."""
    text = _given(options) or "{}"
    if not text.startswith("{"):
        return None
    try:
        return dict(json.loads(text))
    except ValueError as error:
        raise ConfigError(f"settings= is neither a path nor a JSON object: {error}.") from None


def of_option(options: ClaudeAgentOptions) -> dict[str, Json]:
    """Return what the `settings` option holds, whether it is JSON text or names a file."""
    given = inline(options)
    return _read(Path(options.cwd or "", _given(options))) if given is None else given


def _given(options: ClaudeAgentOptions) -> str:
    return str(options.extra_args.get("settings") or options.settings or "").strip()


def _files(options: ClaudeAgentOptions) -> Iterator[Path]:
    inherited, folder = {**os.environ, **options.env}, Path(options.cwd or "")
    config = Path(inherited.get("CLAUDE_CONFIG_DIR") or Path(inherited.get("HOME") or Path.home(), ".claude"))
    files = {
        "user": config / "settings.json",
        "project": folder / ".claude/settings.json",
        "local": folder / ".claude/settings.local.json",
    }
    sources = options.setting_sources
    if sources is None and options.skills is not None:
        sources = ["user", "project"]
    yield from (path for source, path in files.items() if sources is None or source in sources)


def _read(path: Path) -> dict[str, Json]:
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):  # Whether such a file is an error is for the CLI to say.
        return {}
    return settings if isinstance(settings, dict) else {}
