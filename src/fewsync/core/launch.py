"""What `torchrun` tells a process. It needs no torch, so the command can ask at once."""

import os


def is_first_rank() -> bool:
    """True too for a process that `torchrun` did not start."""
    return os.environ.get("RANK", "0") == "0"


def is_launched() -> bool:
    """Whether this process is one of several ranks."""
    return os.environ.get("WORLD_SIZE", "1") != "1"
