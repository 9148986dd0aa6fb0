"""Runs and comparisons on disk: nothing else knows the names and formats of their files.

Only `folder` loads torch, which reports do without. It does not load pydantic.
"""
