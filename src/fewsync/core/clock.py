"""The virtual clock's classes of fast and slow clients, from Wang et al. (ICML 2024).

The simulator draws each client's training time from these classes, and reports read them too. This
module must therefore not import torch.
"""

import numpy as np
from numpy.typing import NDArray

SHORTEST = 1.0
"""The least time that a client takes to train."""

_CLASS_ENDS = np.array([0.64, 0.92])  # 64% of the clients are fast, 28% medium and 8% slow.
_LOWS, _WIDTHS = np.array([SHORTEST, 3, 5]), np.array([1.0, 2, 3])
_LARGE = np.array([1.0, 1, 10])
"""The factor that large delays put on each class's times."""


def durations(
    speeds: NDArray[np.float64], draws: NDArray[np.float64], large_delays: bool
) -> NDArray[np.float64]:
    """Returns the clients' training times, given two uniform numbers in [0, 1) for each client.

    A client's entry of `speeds` picks its class, and its entry of `draws` picks a time in the range
    of that class.
    """
    classes = _CLASS_ENDS.searchsorted(speeds, side="right")
    lows, widths = (_LOWS * _LARGE, _WIDTHS * _LARGE) if large_delays else (_LOWS, _WIDTHS)
    return np.asarray(lows[classes] + widths[classes] * draws)


def with_large_delays(mild: NDArray[np.float64]) -> NDArray[np.float64]:
    """Converts training times under mild delays into the times that large delays would give.

    The classes do not overlap, and keep their order. So this also converts the lengths of
    synchronous rounds, each of which is the time of the round's slowest client.
    """
    return np.asarray(mild * _LARGE[_LOWS[1:].searchsorted(mild, side="right")])
