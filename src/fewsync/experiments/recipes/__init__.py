"""Recipes for the experiments of Hou et al., and that paper's published results."""

from fewsync.experiments.recipes.figures import PublishedFigure, published
from fewsync.experiments.recipes.settings import RECIPES, departures, for_one_run

__all__ = ["RECIPES", "PublishedFigure", "departures", "for_one_run", "published"]
