"""Robust aggregators, which replace the mean as `aggregator=`, and attacks to test them with."""

from fewsync.robust.aggregators import GeometricMedian, Krum, Median, RobustRule, TrimmedMean
from fewsync.robust.attacks import LabelFlip, LittleIsEnough, Mimic, SignFlip

__all__ = [
    "GeometricMedian",
    "Krum",
    "LabelFlip",
    "LittleIsEnough",
    "Median",
    "Mimic",
    "RobustRule",
    "SignFlip",
    "TrimmedMean",
]
