"""Keeping a test away from the machine's own keys, config and network."""

import contextlib
import functools
import importlib.util
import ipaddress
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TELEMETRY_OFF = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DO_NOT_TRACK": "1",
    "FLYTE_DISABLE_SENTRY": "1",
    "FLYTE_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def clean_environment(home: Path, provider_url: str | None = None) -> dict[str, str]:
    """An environment made from nothing: a scratch `HOME`, telemetry off, and dummy keys for a provider on loopback."""
    environment = {
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        **_TELEMETRY_OFF,
    }
    if (litellm := importlib.util.find_spec("litellm")) and litellm.origin:
        # LiteLLM sets this only as it is imported. Without it, a later test would download a tokenizer.
        environment["TIKTOKEN_CACHE_DIR"] = str(Path(litellm.origin).parent / "litellm_core_utils/tokenizers")
    if provider_url:
        environment |= {f"{vendor}_API_KEY": "dummy-key" for vendor in ("ANTHROPIC", "GOOGLE", "OPENAI")}
        environment |= {"ANTHROPIC_BASE_URL": provider_url, "GOOGLE_GEMINI_BASE_URL": provider_url}
        environment["OPENAI_BASE_URL"] = f"{provider_url}/v1"
        # Loopback needs no public authority, and an SDK reads them all again for each client that it makes.
        environment["SSL_CERT_FILE"] = str(Path(__file__).with_name("_no_authority.pem"))
    return environment


_guards: list[list[str]] = []


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Block Python's look-ups and connections beyond loopback, and fail at the end even if the error was swallowed."""
    _install_hook()
    blocked: list[str] = []
    _guards.append(blocked)
    try:
        yield
    finally:
        _guards.pop()
    if blocked:
        raise AssertionError(f"The test tried to reach beyond loopback: {', '.join(sorted(set(blocked)))}")


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if _guards and host and not _is_loopback(name := os.fsdecode(host)):
        _guards[-1].append(name)
        raise ConnectionRefusedError(f"Tests may only reach loopback, not {name}.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
