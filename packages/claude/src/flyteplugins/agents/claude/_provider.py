"""Connect to the provider as the CLI would, with the same base URL, proxy and certificates."""

import ssl
import urllib.request
from collections.abc import Mapping

import httpx2

from flyteplugins.agents.core import ConfigError

_DEFAULT_URL = "https://api.anthropic.com"
# In the CLI's order. It uses the first that is set, whatever the provider's scheme.
_PROXIES = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY")
_CLI_TIMEOUT_MS = 600_000


def client(environment: Mapping[str, str]) -> httpx2.AsyncClient:
    """A client for the provider that a CLI with this environment would talk to."""
    try:
        url = httpx2.URL(environment.get("ANTHROPIC_BASE_URL") or _DEFAULT_URL)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ConfigError(f"ANTHROPIC_BASE_URL is not an http or https URL. Unset it, or write it like {_DEFAULT_URL}.")
    address = _proxy_address(url, environment)
    needs_tls = url.scheme == "https" or address.startswith("https:")
    # Loading the trusted certificates is the slowest part of making a client.
    tls = _tls(environment) if needs_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    timeout = environment.get("API_TIMEOUT_MS", "")
    return httpx2.AsyncClient(
        base_url=url,
        verify=tls,
        proxy=httpx2.Proxy(address, ssl_context=tls if address.startswith("https:") else None) if address else None,
        timeout=(int(timeout) if timeout.isdecimal() else _CLI_TIMEOUT_MS) / 1000,
        follow_redirects=True,
        trust_env=False,
    )


def no_proxy_hosts(environment: Mapping[str, str]) -> list[str]:
    """The hosts that are reached without a proxy."""
    return (environment.get("no_proxy") or environment.get("NO_PROXY") or "").replace(",", " ").split()


def proxy(environment: Mapping[str, str]) -> str:
    return next(filter(None, map(environment.get, _PROXIES)), "")


def _proxy_address(url: httpx2.URL, environment: Mapping[str, str]) -> str:
    address, host = proxy(environment), f"{url.host}:{url.port or (443 if url.scheme == 'https' else 80)}"
    exempt = {"no": ",".join(no_proxy_hosts(environment))}
    if not address or urllib.request.proxy_bypass_environment(host, exempt):  # type: ignore[attr-defined]
        return ""
    return address if "://" in address else f"http://{address}"


def _tls(environment: Mapping[str, str]) -> ssl.SSLContext:
    context, names = httpx2.create_ssl_context(), "NODE_EXTRA_CA_CERTS"
    try:
        if extra := environment.get(names):
            context.load_verify_locations(extra)
        if certificate := environment.get("CLAUDE_CODE_CLIENT_CERT"):
            names, key = "CLAUDE_CODE_CLIENT_CERT and CLAUDE_CODE_CLIENT_KEY", environment.get("CLAUDE_CODE_CLIENT_KEY")
            context.load_cert_chain(certificate, key, environment.get("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", ""))
    except OSError as error:
        raise ConfigError(f"Cannot load {names}: {error}. Give the path of a readable PEM file.") from error
    return context
