"""The built-in models: plain `torch.nn` modules, sized to fit the data."""

from fewsync.models.catalog import MODELS, build

__all__ = ["MODELS", "build"]
