"""A reader for each form that the user's own data may have, except tables."""
