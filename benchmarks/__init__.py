"""Measurements that are too slow and too noisy for CI."""
