"""A coding agent. Kill it at any moment and run it again, in the same checkout or a fresh one: its edits are there.

python fix_test.py REPOSITORY RUN_ID

The agent may run any command, so give it a repository and a machine where that can do no harm.
"""

import logging
import sys

from flyteplugins.agents.claude import run_agent_sync

# One line for each step, saying whether it is live or replayed.
steps = logging.getLogger("flyteplugins.agents")
steps.setLevel(logging.INFO)
steps.addHandler(logging.StreamHandler())
steps.propagate = False

if __name__ == "__main__":
    repository, run_id = sys.argv[1:]
    answer = run_agent_sync(
        "Fix the failing test, and commit the fix.",
        model="claude-sonnet-4-6",
        allowed_tools=["Bash", "Read", "Edit"],
        cwd=repository,
        folder=repository,
        run_id=run_id,
    )
    print(answer)
