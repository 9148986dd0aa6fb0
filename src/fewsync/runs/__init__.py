"""Runs and comparisons on disk: nothing else knows the names and formats of their files.

Reports run without torch, so only `folder` may load it. `simulate` runs without pydantic, so
`folder`, `files`, `history`, `private` and `migration` must not load that.
"""
