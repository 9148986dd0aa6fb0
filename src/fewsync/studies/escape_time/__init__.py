"""How long noise takes to carry a run out of a minimum."""
