"""A user's own table as training data. Importing this package loads pandas and pyarrow."""

from fewsync.data.tables.read import read_table

__all__ = ["read_table"]
