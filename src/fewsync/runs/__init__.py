"""Runs and comparisons on disk: nothing else knows the names and formats of their files.

Reports run without torch, so only `folder` may load it. `simulate` runs without pydantic, so
`folder`, `files`, `history` and `private` must not load that.
"""
