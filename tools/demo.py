"""Run an agent, kill it just after its refund or its edit, run it again, and count what was paid for and done."""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from flyteplugins.agents.core.testing import Call, Conversation, Hangup, Reply, ScriptedProvider, clean_environment

PACKAGES = Path(__file__).resolve().parent.parent / "packages"
EXAMPLES = {path.parents[1].name: path for path in sorted(PACKAGES.glob("*/examples/refund.py"))}
STEP = re.compile(r"(live|replayed) +\S+ +(model|tool): (.*)")


REFUND = [
    Call("look_up_order", {"order": "42"}),
    Call("refund", {"order": "42", "amount": 59}),
    Call("send_mail", {"to": "customer@example.com", "text": "We have refunded your order."}),
]
SHOP = {
    ".gitignore": "__pycache__/\n",
    "shop.py": "def total(price, count):\n    return price + count\n",
    "test_shop.py": "from shop import total\n\nassert total(3, 2) == 6\n",
}
TEST = f"{shlex.quote(sys.executable)} -B test_shop.py"
GIT = "git -c user.name=demo -c user.email=demo@example.com"


class Model:
    """The scripted model. Until the kill it leaves the request after `pause_after` calls open, as a slow one would."""

    def __init__(self, calls: Sequence[Call], pause_after: int, answer: str) -> None:
        self.killed = threading.Event()
        self._calls = calls
        self._pause_after = pause_after
        self._answer = answer

    def __call__(self, conversation: Conversation) -> Reply:
        done = len(conversation.results)
        if done == self._pause_after and not self.killed.is_set():
            self.killed.wait(20)
            self.killed.set()
            raise Hangup
        return Reply(calls=[self._calls[done]]) if done < len(self._calls) else Reply(text=self._answer)


def attempt(command: list[str], folder: Path, environment: Mapping[str, str], *, kill_after: str = "") -> list[str]:
    """Run the agent and print its steps, up to `kill_after`. Gives the kind, "model" or "tool", of each live one."""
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
                    if step.group(2, 3) == ("tool", kill_after):
                        os.killpg(agent.pid, signal.SIGKILL)
        except KeyboardInterrupt:
            os.killpg(agent.pid, signal.SIGKILL)
            raise
    if agent.returncode != (-signal.SIGKILL if kill_after else 0):
        problem = "failed" if agent.returncode else f"ended without calling {kill_after}"
        sys.exit(f"The agent {problem}. It printed:\n\n{''.join(output)}")
    return live


def demonstrate(sdk: str, model_name: str | None, folder: Path, stack: contextlib.ExitStack) -> bool:
    shutil.copy(EXAMPLES[sdk], folder)
    command = ["flyte", "run", "--local", "--name", f"demo-{uuid.uuid4().hex[:8]}", "refund.py", "support"]
    command += ["--request", "Order 42 arrived broken."]
    model, provider = Model(REFUND, 2, "Order 42 is refunded."), None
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
    live = attempt(command, folder, environment, kill_after="refund")
    model.killed.set()
    print("  killed with SIGKILL\n\nThe same command again:", flush=True)
    second = attempt(command, folder, environment)

    turns = (live + second).count("model")
    ledger = [line.split()[0] for line in (folder / "ledger.txt").read_text().splitlines()]
    print(f"\nModel turns in the run:         {turns}")
    if provider:
        print(f"Turns the provider answered:    {len(provider.answered)}")
    print(f"Refunds in the tool's ledger:   {ledger.count('refund')}")
    print(f"Mails in the tool's ledger:     {ledger.count('mail')}")
    return ledger.count("refund") == 1 and (provider is None or len(provider.answered) == turns == 4)


def demonstrate_coding(folder: Path, stack: contextlib.ExitStack) -> bool:
    source = str(folder / "first/shop.py")
    calls = [
        Call("Bash", {"command": f"{TEST} || echo It fails."}),
        Call("Read", {"file_path": source}),
        Call("Edit", {"file_path": source, "old_string": "price + count", "new_string": "price * count"}),
        Call("Bash", {"command": f"{TEST} && {GIT} commit -qam 'Multiply the price by the count'"}),
    ]
    print("Model: a scripted one on loopback, so no key is needed. The agent is Claude's, with its own tools.")
    provider = stack.enter_context(ScriptedProvider(model := Model(calls, 3, "The test passes.")))
    stack.callback(model.killed.set)
    environment = clean_environment(folder, provider.url) | {"FLYTE_AGENTS_HOME": str(folder / "journal")}

    def shell(command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)

    (folder / "shop").mkdir()
    for name, text in SHOP.items():
        (folder / "shop" / name).write_text(text)
    if (made := shell(f"cd shop && git init -q && git add . && {GIT} commit -qm 'Add the shop'")).returncode:
        sys.exit(f"This demo needs git. {made.stderr}")
    shutil.copy(PACKAGES / "claude/examples/fix_test.py", folder)
    for clone, kill_after in (("first", "Edit"), ("second", "")):
        print(f"\n$ git clone shop {clone} && python fix_test.py {clone} fix-17", flush=True)
        shell(f"git clone shop {clone}")
        attempt([sys.executable, "fix_test.py", clone, "fix-17"], folder, environment, kill_after=kill_after)
        if kill_after:
            model.killed.set()
            shutil.rmtree(folder / clone)
            print("  killed with SIGKILL, and its clone is deleted")
    for command in ("git -C second log --format=%s", "flyte agents files fix-17 --diff"):
        print(f"\n$ {command}\n{shell(command).stdout}", end="")
    passes = shell(f"cd second && {TEST} && git diff --exit-code HEAD").returncode == 0
    print(f"\nThe test in the second clone:   {'passes' if passes else 'fails'}")
    print(f"Turns the provider answered:    {len(provider.answered)}")
    return passes and len(provider.answered) == len(calls) + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sdk", choices=EXAMPLES, help="by default, openai")
    parser.add_argument("--coding", action="store_true", help="a coding agent, which finishes in a fresh clone")
    parser.add_argument("--model", help="a real model, called with the SDK's usual key variable; this costs money")
    parser.add_argument("--ui", action="store_true", help="the web console, with jobs to approve, watch and rescue")
    parser.add_argument("--port", type=int, help="for --ui; by default, any free port")
    arguments = parser.parse_args()
    if arguments.ui:
        if arguments.coding or arguments.model or arguments.sdk:
            parser.error("--ui runs its own scripted jobs. Leave out --sdk, --coding and --model.")
        if not 0 <= (port := arguments.port or 0) <= 65535:
            parser.error("--port takes a number from 0 to 65535.")
        # It is a program of its own, so that the other demos need neither the web extra nor Pydantic AI.
        os.execv(sys.executable, [sys.executable, str(Path(__file__).resolve().with_name("demo_ui.py")), str(port)])
    if arguments.port is not None:
        parser.error("--port goes with --ui.")
    if arguments.coding and (arguments.model or arguments.sdk not in (None, "claude")):
        parser.error("--coding runs Claude's tools under a scripted model. Leave out --sdk and --model.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agents-demo-")))
        if arguments.coding:
            went_well = demonstrate_coding(folder.resolve(), stack)
        else:
            went_well = demonstrate(arguments.sdk or "openai", arguments.model, folder, stack)
        if not went_well:
            sys.exit("\nSomething was lost or done twice.")
    print("\nNothing was paid for or done twice.")


if __name__ == "__main__":
    main()
