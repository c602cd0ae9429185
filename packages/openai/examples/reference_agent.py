"""The reference tools behind a model. Set OPENAI_API_KEY, and run: python reference_agent.py"""

from flyteplugins.agents.core import reference
from flyteplugins.agents.openai import run_agent_sync, tool

tools = [
    tool(reference.assemble, params={"tag": "demo", "repeat": 2}),
    reference.passthrough,
    tool(reference.wait, params={"seconds": 0.1}),
]

if __name__ == "__main__":
    request = "Assemble a message titled Hello with the subtitle World, pass it through, wait, and then repeat it."
    print(run_agent_sync(request, model="gpt-4.1", tools=tools, tool_context={"element_id": "e1"}, run_id="reference"))
