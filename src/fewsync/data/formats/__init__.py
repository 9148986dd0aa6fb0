"""Readers of the user's own data, apart from tables. Each gives `RawData`."""
