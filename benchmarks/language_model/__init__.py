"""A character transformer on two ranks across a slow link, by each method in turn."""
