import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.testing._suite.base import echo

REFUSED = {
    "Amazon Bedrock": {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}},
    "Google Vertex AI": {"settings": '{"env": {"CLAUDE_CODE_USE_VERTEX": "true"}}'},
    "Microsoft Foundry": {"env": {"CLAUDE_CODE_USE_FOUNDRY": "1"}},
    "resume=": {"resume": "earlier"},
    "--continue": {"extra_args": {"continue": None}},
    "background agent 'scout'": {"agents": {"scout": sdk.AgentDefinition("Scouts.", "Scout.", background=True)}},
    "`Monitor`": {"allowed_tools": ["Monitor"]},
}


@pytest.mark.parametrize("named", REFUSED)
async def test_what_cannot_be_recorded_is_refused_by_name(world, named):
    with pytest.raises(ConfigError, match=f"{named}.*durable=False"):
        await world.run(run_id="refused", **REFUSED[named])
    assert world.provider.exchanges == []


async def test_refused_run_goes_ahead_without_recording(world):
    world.script = echo
    first = await world.run("One.", durable=False)
    second = await world.run("Two.", durable=False, resume=first.native.session_id)
    assert world.last.prompts == ["One.", "Two."]
    assert (second.output, second.usage.requests) == (world.provider.answered[-1].reply.text, 1)
