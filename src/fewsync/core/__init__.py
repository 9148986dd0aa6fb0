"""What every other layer stands on: errors, settings, seeding and the parameter layout."""
