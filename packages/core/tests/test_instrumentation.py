from types import SimpleNamespace

import pytest

from flyteplugins.agents.core import (
    apply_call_wrapper,
    apply_instrumentation,
    instrumented_frameworks,
    register_call_wrapper,
    register_instrumentor,
    unregister_call_wrapper,
    unregister_instrumentor,
)


@pytest.fixture(autouse=True)
def _unregistered():
    yield
    unregister_instrumentor("sdk")
    unregister_call_wrapper("sdk")


def test_latest_instrumentor_applies_to_its_framework_until_unregistered():
    payload = {"model": "m"}
    register_instrumentor("sdk", lambda given: given | {"by": "first"})
    register_instrumentor("sdk", lambda given: given | {"by": "second"})
    assert apply_instrumentation("sdk", payload) == {"model": "m", "by": "second"}
    assert apply_instrumentation("other", payload) is payload
    assert "sdk" in instrumented_frameworks()

    unregister_instrumentor("sdk")
    assert apply_instrumentation("sdk", payload) is payload
    assert "sdk" not in instrumented_frameworks()


def test_instrumentor_can_supply_a_missing_payload():
    register_instrumentor("sdk", lambda given: given or {"hooks": []})
    assert apply_instrumentation("sdk", None) == {"hooks": []}


def test_instrumentor_sees_the_live_objects_themselves():
    client = SimpleNamespace()
    register_instrumentor("sdk", lambda given: given)
    assert apply_instrumentation("sdk", {"clients": [client]})["clients"][0] is client


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_failing_instrumentor_leaves_no_half_made_change(kind, caplog):
    def instrumentor(given):
        fields = given if kind is dict else vars(given)
        fields["model"] = "changed"
        fields["hooks"]["start"][0]["calls"].append("added")
        raise RuntimeError("exporter is down")

    payload = kind(model="m", hooks={"start": [{"calls": []}]})
    register_instrumentor("sdk", instrumentor)
    assert apply_instrumentation("sdk", payload) is payload
    assert payload == kind(model="m", hooks={"start": [{"calls": []}]})
    assert "exporter is down" in caplog.text


def test_latest_call_wrapper_applies_to_its_framework_until_unregistered():
    register_call_wrapper("sdk", lambda call: lambda text: ("first", call(text)))
    register_call_wrapper("sdk", lambda call: lambda text: ("second", call(text)))
    assert apply_call_wrapper("sdk", len)("abc") == ("second", 3)
    assert apply_call_wrapper("other", len) is len
    assert "sdk" not in instrumented_frameworks()

    unregister_call_wrapper("sdk")
    assert apply_call_wrapper("sdk", len) is len


def test_failing_call_wrapper_is_logged_and_skipped(caplog):
    register_call_wrapper("sdk", lambda call: 1 / 0)
    assert apply_call_wrapper("sdk", len) is len
    assert "ZeroDivisionError" in caplog.text


def test_hook_that_returns_nothing_changes_nothing():
    register_instrumentor("sdk", lambda given: None)
    register_call_wrapper("sdk", lambda call: None)
    assert apply_instrumentation("sdk", {"model": "m"}) == {"model": "m"}
    assert apply_call_wrapper("sdk", len) is len
