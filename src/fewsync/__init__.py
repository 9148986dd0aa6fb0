"""Train PyTorch models with few synchronisations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fewsync.core.version import __version__ as __version__

if TYPE_CHECKING:
    from fewsync._api import *  # noqa: F403
else:
    _SUBPACKAGES = (
        *("algorithms", "data", "flower", "geometry", "huggingface"),
        *("models", "reports", "robust", "rules", "studies"),
    )

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return import_module(f"fewsync.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = import_module("fewsync._api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'fewsync' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
