"""Runs at the start of every interpreter in the tests, since `conftest.py` puts it on the path.

A short process that imports torch would otherwise spend a third of its time in the garbage
collector, which scans the modules again and again as they load, and once more on exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
