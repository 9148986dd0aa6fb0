"""Runs described by a file or by flags, on named data sets and models."""
