"""Work that a model did not ask for, recorded beside a turn's calls."""

import pytest

from flyteplugins.agents.core import Tokens
from flyteplugins.agents.core.adapter import Answer, Call, Outcome, Prompt, RunOptions, open_run


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs a step before the first turn, the turn, and a step for each id. `attempt.done` lists what really ran."""
    monkeypatch.setenv("FLYTE_AGENTS_HOME", str(tmp_path))

    async def ask():
        run.done.append("turn")
        return Answer(payload=None)

    async def step(branch, id):
        async def execute():
            run.done.append(id)
            return Outcome(value=f"{id}{len(run.done)}", tokens=Tokens(input_tokens=10))

        return (await branch.step(Call(id, "work", {}), execute)).value

    async def run(ids, *, model="m", refuse=False):
        options = RunOptions(run_id="r", on_drift="rerun")
        async with open_run(sdk="test", name="a", input="", options=options, bad_answer=(ValueError,)) as opened:
            await step(opened.branch(), "early")
            await opened.branch().turn(Prompt(model=model), ask)
            values = [await step(opened.branch(), id) for id in ids]
            if refuse:
                raise ValueError("bad answer")
            return opened.finish(values, None)

    run.done = []
    return run


async def test_steps_are_found_by_id_and_occurrence_in_any_order(attempt):
    live, replayed = await attempt("aab"), await attempt("baa")
    assert (live.output, replayed.output) == (["a3", "a4", "b5"], ["b5", "a3", "a4"])
    assert attempt.done == ["early", "turn", "a", "a", "b"]
    assert (live.usage.paid.input_tokens, replayed.usage.replayed.input_tokens) == (40, 40)


async def test_redone_turn_redoes_its_steps(attempt):
    await attempt("a")
    await attempt("a", model="other")
    assert attempt.done == ["early", "turn", "a", "turn", "a"]


async def test_step_does_not_keep_a_refused_answer(attempt):
    with pytest.raises(ValueError, match="bad answer"):
        await attempt("a", refuse=True)
    await attempt("a")
    assert attempt.done == ["early", "turn", "a", "turn", "a"]
