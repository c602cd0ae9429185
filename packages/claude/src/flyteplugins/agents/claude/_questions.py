"""Have a person answer the model's `AskUserQuestion` calls, through core's waits."""

from claude_agent_sdk import ClaudeAgentOptions

from flyteplugins.agents.core import ask_user
from flyteplugins.agents.core.adapter import Json

from . import _cli


def is_asked_for(options: ClaudeAgentOptions) -> bool:
    """Whether the options name the tool, which the CLI offers only to a program that answers permission prompts."""
    names = options.tools if isinstance(options.tools, list) else options.allowed_tools
    return _cli.QUESTION_TOOL in names and _cli.QUESTION_TOOL not in options.disallowed_tools


async def with_answers(args: Json) -> Json:
    """Ask the call's questions one after another, and return its arguments with the answers added."""
    answers = {}
    for question in args["questions"]:
        choices = [f"- {option['label']}: {option['description']}" for option in question["options"]]
        answer_type = list[str] | str if question.get("multiSelect") else str
        answer = await ask_user("\n".join([question["question"], *choices]), answer_type=answer_type)
        answers[question["question"]] = answer if isinstance(answer, str) else ", ".join(answer)
    return {**args, "answers": answers}
