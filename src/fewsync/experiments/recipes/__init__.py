"""The settings of Hou et al. by name, and the figures that they published."""

from fewsync.experiments.recipes.figures import Published, published
from fewsync.experiments.recipes.settings import RECIPES, departures, for_one_run

__all__ = ["RECIPES", "Published", "departures", "for_one_run", "published"]
