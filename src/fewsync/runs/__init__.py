"""The run folder: nothing else knows the names and formats of its files."""
