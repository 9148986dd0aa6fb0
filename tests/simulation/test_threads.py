"""Signals that arrive while threads share a round's work."""

import signal
import threading

import pytest
import torch

from fewsync.engines.threads import Threads


def signalled(handler, times, log):
    """Runs two threads, of which the first gets `times` signals in its first item."""

    def work(thread, item):
        if thread == 0:
            for _ in range(0 if log else times):
                signal.raise_signal(signal.SIGINT)
            log.append(item)

    threads, cores = Threads(threading.Event()), torch.get_num_threads()
    before = signal.signal(signal.SIGINT, handler)
    try:
        with threads.open():
            threads.resize(2, 2)
            threads.run(work, range(4), [1] * 4)
    finally:
        torch.set_num_threads(cores)
        assert signal.signal(signal.SIGINT, before) is handler


@pytest.mark.parametrize(("times", "finished"), [(1, [0]), (2, [])])
def test_ctrl_c_lets_the_current_item_end_unless_it_is_repeated(times, finished):
    log = []
    with pytest.raises(KeyboardInterrupt):
        signalled(signal.default_int_handler, times, log)
    assert log == finished


def test_a_handler_that_raises_nothing_cancels_nothing():
    seen, log = [], []
    signalled(lambda number, _: seen.append(number), 1, log)
    assert (seen, log) == ([signal.SIGINT], [0, 2])
