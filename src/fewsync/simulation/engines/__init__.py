"""Engines compute gradients. All give the results of `loop`; they differ in speed."""
