"""Durable runs of Google ADK agents."""
