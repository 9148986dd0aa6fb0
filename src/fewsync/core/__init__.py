"""The foundations of every other layer: errors, settings, seeding and the parameter layout."""
