"""Reads and writes runs and comparisons. No other package knows their files' names and formats.

Reports run without torch, so only `folder` may import torch. `simulate` runs without pydantic, so
`folder`, `files`, `history` and `private` must not import pydantic.
"""
