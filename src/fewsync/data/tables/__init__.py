"""Reads a table into named columns. These modules import pandas and pyarrow."""
