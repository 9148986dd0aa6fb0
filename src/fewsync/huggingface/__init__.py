"""Versions of Hugging Face's `Trainer` and `Accelerator` whose ranks take local steps."""

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fewsync.huggingface needs transformers and accelerate. "
        "Run: pip install 'fewsync[transformers]'"
    ) from error

from fewsync.huggingface.accelerator import Accelerator
from fewsync.huggingface.trainer import Trainer

__all__ = ["Accelerator", "Trainer"]
