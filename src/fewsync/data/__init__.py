"""Loads data sets, partitions them among clients, and augments images."""

from fewsync.data.augment import FlipCrop
from fewsync.data.catalog import DATASETS, load
from fewsync.data.partition import dirichlet, dirichlet_by_class, iid, natural, shards, split
from fewsync.data.reader import read
from fewsync.data.splits import Splits

__all__ = [
    "DATASETS",
    "FlipCrop",
    "Splits",
    "dirichlet",
    "dirichlet_by_class",
    "iid",
    "load",
    "natural",
    "read",
    "shards",
    "split",
]
