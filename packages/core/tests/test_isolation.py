"""The loopback guard. These tests only announce audit events: they open no socket and look up no name."""

import contextlib
import sys

import pytest

from flyteplugins.agents.core.testing import clean_environment, loopback_only

EVENTS = {
    "socket.connect": lambda host: (None, (host, 443)),
    "socket.sendto": lambda host: (None, (host, 443)),
    "socket.getaddrinfo": lambda host: (host, 443, 0, 0, 0),
    "socket.gethostbyname": lambda host: (host,),
}


def announce(*events):
    """Gives the events that the guard let through, and what it said at the end."""
    passed = []
    try:
        with loopback_only():
            for event in events:
                with contextlib.suppress(ConnectionRefusedError):
                    sys.audit(*event)
                    passed.append(event)
    except AssertionError as error:
        return passed, str(error)
    return passed, None


@pytest.mark.parametrize("name", EVENTS)
def test_other_hosts_are_refused_and_fail_the_test_even_if_the_error_is_swallowed(name):
    hosts = ["192.0.2.1", "2001:db8::1", b"bytes.invalid", "localhost.invalid", "127.0.0.1.invalid"]
    passed, verdict = announce(*((name, *EVENTS[name](host)) for host in hosts))
    assert passed == []
    assert verdict.endswith("loopback: 127.0.0.1.invalid, 192.0.2.1, 2001:db8::1, bytes.invalid, localhost.invalid")


@pytest.mark.parametrize("name", EVENTS)
def test_loopback_is_allowed(name):
    events = [(name, *EVENTS[name](host)) for host in ("127.0.0.1", "127.1.2.3", "::1", "localhost", b"localhost")]
    assert announce(*events) == (events, None)


def test_events_that_reach_no_host_are_allowed():
    events = [("socket.connect", None, "made-up.sock"), ("socket.getaddrinfo", None, 0, 0, 0, 0), ("made.up", "x")]
    assert announce(*events) == (events, None)


def test_inner_guard_keeps_its_refusals_to_itself():
    with loopback_only():
        assert "host.invalid" in announce(("socket.gethostbyname", "host.invalid"))[1]
        assert announce() == ([], None)


def test_clean_environment_inherits_nothing(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "HTTPS_PROXY", "FLYTECTL_CONFIG", "PATH"):
        monkeypatch.setenv(name, "from-the-machine")
    for url in (None, "http://127.0.0.1:1"):
        environment = clean_environment(tmp_path, url)
        assert "from-the-machine" not in str(environment)
        assert environment["HOME"] == str(tmp_path)
        assert environment.get("ANTHROPIC_BASE_URL") == url
