"""Comparisons, which tune each algorithm equally and then run it on several seeds."""
