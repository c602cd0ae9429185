"""Durable runs of Claude Agent SDK agents."""
