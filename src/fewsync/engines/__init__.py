"""Engines take clients through their steps. All give the results of `loop`, some faster."""
