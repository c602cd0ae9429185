"""Durable runs of Pydantic AI agents."""
