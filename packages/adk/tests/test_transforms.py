from google.adk.agents import SequentialAgent
from google.adk.sessions import InMemorySessionService

from flyteplugins.agents.adk import transform_agent
from flyteplugins.agents.core import S
from flyteplugins.agents.core.testing._suite.base import echo


async def test_changes_reach_the_stored_session_and_survive_a_crash(world):
    world.script, clock, service = echo, iter(range(9)), InMemorySessionService()

    def keywords():
        first = S.capture("ticket") >> S.compute(at=lambda _: next(clock)) >> S.set(note=None, old=1) >> S.drop("draft")
        steps = [
            transform_agent(first, "first"),
            transform_agent(S.drop("old")),
            world.driver.agent("reply", instruction="Answer {ticket}, of {at}.", output_key="answer"),
            transform_agent(S.default(old="new", note="unused") >> S.counter("user:seen")),
        ]
        session = {"session_service": service, "session_id": "s", "auto_create_session": True}
        return {"agent": SequentialAgent(name="desk", sub_agents=steps), "state_delta": {"draft": 1}, **session}

    await world.crash(0, world.run_with(keywords() | {"run_id": "r"}, "Help"))
    answer = (await world.run_with(keywords() | {"run_id": "r"}, "Help")).output
    assert "Answer Help, of 0." in world.last.instructions
    state = (await service.get_session(app_name="desk", user_id="user", session_id="s")).state
    assert state.pop("_flyte_removed") == ["draft"]
    assert state == {
        "ticket": "Help",
        "at": 0,
        "note": None,
        "old": "new",
        "draft": None,
        "answer": answer,
        "user:seen": 1,
    }
