"""How flat a trained model's minimum is: its loss landscape, and its sharpness as numbers."""

from fewsync.geometry.hessian import Sharpness, sharpness
from fewsync.geometry.surfaces import Landscape, landscape

__all__ = ["Landscape", "Sharpness", "landscape", "sharpness"]
