"""The settings of Hou et al. by name, and the figures that they published."""

from fewsync.experiments.recipes.figures import PublishedFigure, published
from fewsync.experiments.recipes.settings import RECIPES, departures, for_one_run

__all__ = ["RECIPES", "PublishedFigure", "departures", "for_one_run", "published"]
