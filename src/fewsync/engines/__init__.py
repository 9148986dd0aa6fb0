"""The engines, which take simulated clients' steps.

The `loop` engine is the reference. The other engines are faster, and differ from it only in
rounding.
"""
