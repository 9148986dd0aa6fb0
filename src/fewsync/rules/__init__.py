"""Update rules: the arithmetic of an optimizer, usable on a worker or on the server."""

from fewsync.rules.adam import Adagrad, Adam, AMSGrad, SmoothAdam, Yogi
from fewsync.rules.adamom import Adamom
from fewsync.rules.momentum import SGD, SGDM, HeavyBall, Nesterov
from fewsync.rules.rule import Rule

__all__ = [
    "SGD",
    "SGDM",
    "AMSGrad",
    "Adagrad",
    "Adam",
    "Adamom",
    "HeavyBall",
    "Nesterov",
    "Rule",
    "SmoothAdam",
    "Yogi",
]
