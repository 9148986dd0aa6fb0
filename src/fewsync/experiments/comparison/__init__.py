"""Algorithms × seeds, after equal tuning."""
