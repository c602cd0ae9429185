"""An agent in Flyte's chat app. It needs core's `agent` extra, fastapi and uvicorn. Run: python chat.py"""

import uvicorn
from flyte.ai.chat import AgentChatAppEnvironment

from flyteplugins.agents.core import Agent


def look_up_order(order: str) -> dict[str, object]:
    """Get an order's total and where it is."""
    return {"order": order, "total": 59.0, "status": "out for delivery"}


# For an adapter's agent: ChatAgent(flyteplugins.agents.openai.run_agent, model="gpt-4.1", tools=[look_up_order])
agent = Agent(name="support", instructions="You answer questions on orders.", model="gpt-4.1", tools=[look_up_order])
chat = AgentChatAppEnvironment(name="support-chat", agent=agent, title="Support")

if __name__ == "__main__":
    uvicorn.run(chat.build_fastapi_app(), host="127.0.0.1", port=8080)
