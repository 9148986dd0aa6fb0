"""Adapters between fewsync and the models, losses and batches that users bring."""
