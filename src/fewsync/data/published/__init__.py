"""Readers for the named data sets, in the formats that their makers publish."""
