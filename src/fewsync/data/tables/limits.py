"""The largest table that is read."""

from fewsync.core.errors import InputError

LIMITS = {
    "bytes": 2_000_000_000,
    "characters in a line": 10_000_000,
    "columns": 50_000,
    "cells": 200_000_000,
    "encoded values (rows × features)": 500_000_000,
    "classes": 10_000,
}


def check_limit(count: int, what: str) -> None:
    if count > LIMITS[what]:
        raise InputError(f"The table is past the limit of {LIMITS[what]:,} {what}.")
