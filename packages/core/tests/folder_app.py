"""An agent without an SDK whose calls are shell commands or functions. As a program, it can be killed for real."""

import asyncio
import inspect
import json
import os
import subprocess
import sys

from flyteplugins.agents.core.adapter import Answer, Call, Prompt, RunOptions, Tool, open_run

GIT = {"GIT_CONFIG_NOSYSTEM": "1"} | {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in {"NAME": "test", "EMAIL": "test@example.com", "DATE": "2020-01-01T00:00:00Z"}.items()
}


class Crash(BaseException):
    """Ends an attempt as Ctrl-C would, with no chance to capture anything."""


def sh(folder, command):
    done = subprocess.run(["bash", "-c", command], cwd=folder, env=os.environ | GIT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


async def code(folder, *turns, crash_at=None, unsafe=(), model="none", ran=None, **options):
    """Each turn is one action or a list of them. `crash_at` is the number of the turn that gets no answer."""
    options = RunOptions(**{"run_id": "coding", "folder": folder} | options)

    def as_tool(action):
        async def act() -> str:
            (ran if ran is not None else []).append(action)
            result = sh(getattr(folder, "path", folder), action) if isinstance(action, str) else action()
            return str(await result if inspect.isawaitable(result) else result)

        return Tool(act, retry_safe=action not in unsafe)

    async with open_run(sdk="bare", name="coder", input="Go.", options=options) as run:
        for number, turn in enumerate([*turns, []], 1):
            actions = turn if isinstance(turn, list) else [turn]
            calls = [
                Call(str(place), "act", {"do": one if isinstance(one, str) else ""})
                for place, one in enumerate(actions)
            ]

            async def ask(number=number, calls=calls):
                if number == crash_at:
                    raise Crash
                return Answer(payload=None, calls=calls)

            name = model(number) if callable(model) else model
            answer = await run.branch().turn(Prompt(model=name), ask)
            work = [
                run.branch().call(call, lambda action=action: as_tool(action).invoke({}))
                for call, action in zip(answer.calls, actions, strict=False)
            ]
            outcomes = await asyncio.gather(*work) if len(work) > 1 else [await one for one in work]
            assert not any(outcome.failed for outcome in outcomes), outcomes
        return run.finish("done", None).output


if __name__ == "__main__":
    asyncio.run(code(sys.argv[1], *json.loads(sys.argv[2]), unsafe=sys.argv[3:]))
