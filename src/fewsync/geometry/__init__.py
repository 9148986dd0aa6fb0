"""Measures how flat a trained model's minimum is, as a loss landscape and as Hessian statistics."""

from fewsync.geometry.hessian import Sharpness, sharpness
from fewsync.geometry.surfaces import Landscape, landscape

__all__ = ["Landscape", "Sharpness", "landscape", "sharpness"]
