"""Computes `Worker.full_loss` for simulated clients."""

from dataclasses import replace

from fewsync.adapters.examples import Examples
from fewsync.core.state import under
from fewsync.engines.engine import Sent, Task
from fewsync.engines.loop import LoopEngine
from fewsync.engines.threads import Threads
from fewsync.rounds.personal import starting_weights
from fewsync.simulation.evaluation import Evaluator
from fewsync.simulation.options import Options
from fewsync.simulation.state import Weights


class FullLoss:
    """Scores the model that a client starts from on its training data, as a test set is scored."""

    def __init__(self, options: Options, threads: Threads) -> None:
        self._next = dict[str, Examples]()
        self._evaluate = Evaluator(self._next, replace(options, metrics={}), threads)

    def __call__(self, loop: LoopEngine, task: Task, sent: Sent) -> float:
        x = starting_weights(loop.job.algorithm, sent.broadcast.x, under("memory", task.kept))
        self._next["full"] = task.examples
        scores = self._evaluate(loop, Weights(x, task.buffers(sent.broadcast)), sent.round.number)
        return float(scores["full_loss"])
