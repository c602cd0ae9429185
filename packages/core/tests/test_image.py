import os

import flyte
import pytest

from flyteplugins.agents.core import ConfigError, agents_image

BASE = flyte.Image.from_base("python:3.12").clone(name="base", extendable=True)


def requirements(image):
    return list(image._layers[-1].packages)


def test_wheels_are_copied_and_installed_by_path(tmp_path):
    for name in ("core", "openai", "adk"):
        (tmp_path / f"flyteplugins_agents_{name}-0.1.0-py3-none-any.whl").touch()
    image = agents_image(BASE, ["openai", "core[otel]"], wheels=tmp_path)
    copied = [f"{layer.dst}{layer.src.name}" for layer in image._layers[:-1]]
    assert requirements(image) == [
        f"flyteplugins-agents-core[otel] @ file://{copied[0]}",
        f"flyteplugins-agents-openai @ file://{copied[1]}",
    ]


def test_git_url_names_core_too():
    assert requirements(agents_image(BASE, ["adk"], git="https://example.com/agents@v1")) == [
        f"flyteplugins-agents-{name} @ git+https://example.com/agents@v1#subdirectory=packages/{name}"
        for name in ("core", "adk")
    ]


@pytest.mark.parametrize(
    ("packages", "source", "message"),
    [
        (["adk"], {}, "either wheels="),
        (["flyteplugins-agents-adk"], {"git": "https://example.com/a"}, "not a package's short name"),
        (["adk"], {"git": "flyteplugins-agents"}, "takes a URL"),
        (["adk"], {"wheels": "nowhere"}, "has 0 wheels of flyteplugins-agents-core"),
    ],
)
def test_bad_source_is_named(packages, source, message):
    with pytest.raises(ConfigError, match=message):
        agents_image(BASE, packages, **source)


def test_adapter_that_core_has_never_heard_of_is_installed():
    assert requirements(agents_image(BASE, ["newsdk"], git="https://example.com/a"))[1].endswith("packages/newsdk")


def test_worker_needs_no_wheels():
    os.environ["_U_RUN_BASE"] = "s3://bucket/run"
    assert agents_image(BASE, ["adk"], wheels="nowhere") is BASE
