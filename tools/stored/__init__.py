"""Journals and memories as released versions wrote them, which every later version must open and replay."""
