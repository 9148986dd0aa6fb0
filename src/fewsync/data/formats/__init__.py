"""Readers for the user's own data, apart from tables. Each returns `RawData` or `RunningText`."""
