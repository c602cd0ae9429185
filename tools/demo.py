"""Run a refund agent, kill it just after its refund, run it again, and count what was paid for and done."""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

from flyteplugins.agents.core.testing import Call, Conversation, Hangup, Reply, ScriptedProvider, clean_environment

PACKAGES = Path(__file__).resolve().parent.parent / "packages"
EXAMPLES = {path.parents[1].name: path for path in sorted(PACKAGES.glob("*/examples/refund.py"))}
STEP = re.compile(r"(live|replayed) +\S+ +(model|tool): (.*)")


class Model:
    """The scripted model. Until the kill it leaves the request after the refund unanswered, as a slow one would."""

    def __init__(self) -> None:
        self.killed = threading.Event()

    def __call__(self, conversation: Conversation) -> Reply:
        calls = [
            Call("look_up_order", {"order": "42"}),
            Call("refund", {"order": "42", "amount": 59}),
            Call("send_mail", {"to": "customer@example.com", "text": "We have refunded your order."}),
        ]
        done = len(conversation.results)
        if done == 2 and not self.killed.is_set():
            self.killed.wait(20)
            self.killed.set()
            raise Hangup
        return Reply(calls=[calls[done]]) if done < len(calls) else Reply(text="Order 42 is refunded.")


def attempt(command: list[str], folder: Path, environment: Mapping[str, str], *, kill: bool) -> list[str]:
    """Run the agent and print its steps. Gives the kind, "model" or "tool", of each live one."""
    output, live = [], []
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as agent:
        try:
            for line in agent.stdout or ():
                output.append(line)
                if step := STEP.fullmatch(line.strip()):
                    print(f"  {step[0]}", flush=True)
                    live += [step[2]] if step[1] == "live" else []
                    if kill and step.group(2, 3) == ("tool", "refund"):
                        os.killpg(agent.pid, signal.SIGKILL)
        except KeyboardInterrupt:
            os.killpg(agent.pid, signal.SIGKILL)
            raise
    if agent.returncode != (-signal.SIGKILL if kill else 0):
        problem = "failed" if agent.returncode else "ended without a refund"
        sys.exit(f"The agent {problem}. It printed:\n\n{''.join(output)}")
    return live


def demonstrate(sdk: str, model_name: str | None, folder: Path, stack: contextlib.ExitStack) -> bool:
    shutil.copy(EXAMPLES[sdk], folder)
    command = ["flyte", "run", "--local", "--name", f"demo-{uuid.uuid4().hex[:8]}", "refund.py", "support"]
    command += ["--request", "Order 42 arrived broken."]
    model, provider = Model(), None
    if model_name:
        print(f"Model: {model_name}, with the key in your environment.")
        command += ["--model", model_name]
        environment = dict(os.environ)
    else:
        print("Model: a scripted one on loopback, so no key is needed. --model NAME uses a real one.")
        provider = stack.enter_context(ScriptedProvider(model))
        stack.callback(model.killed.set)
        environment = clean_environment(folder, provider.url)
    environment["FLYTE_AGENTS_HOME"] = str(folder / "journal")

    print(f"\n$ {' '.join(command[:7])} ...", flush=True)
    live = attempt(command, folder, environment, kill=True)
    model.killed.set()
    print("  killed with SIGKILL\n\nThe same command again:", flush=True)
    second = attempt(command, folder, environment, kill=False)

    turns = (live + second).count("model")
    ledger = [line.split()[0] for line in (folder / "ledger.txt").read_text().splitlines()]
    print(f"\nModel turns in the run:         {turns}")
    if provider:
        print(f"Turns the provider answered:    {len(provider.answered)}")
    print(f"Refunds in the tool's ledger:   {ledger.count('refund')}")
    print(f"Mails in the tool's ledger:     {ledger.count('mail')}")
    return ledger.count("refund") == 1 and (provider is None or len(provider.answered) == turns == 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sdk", choices=EXAMPLES, default="openai")
    parser.add_argument("--model", help="a real model, called with the SDK's usual key variable; this costs money")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agents-demo-")))
        if not demonstrate(arguments.sdk, arguments.model, folder, stack):
            sys.exit("\nSomething was done twice.")
    print("\nNothing was paid for or done twice.")


if __name__ == "__main__":
    main()
