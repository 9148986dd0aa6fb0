"""Rules that take the place of the mean, for `aggregator=`, and attacks to try them on."""

from fewsync.robust.attacks import LabelFlip, LittleIsEnough, Mimic, SignFlip
from fewsync.robust.rules import GeometricMedian, Krum, Median, RobustRule, TrimmedMean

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
