"""Update rules, such as Adam, which hold an optimizer's arithmetic for a worker or the server."""

from fewsync.rules.adam import Adagrad, Adam, AMSGrad, SmoothAdam, Yogi
from fewsync.rules.adamom import Adamom
from fewsync.rules.momentum import SGD, SGDM, HeavyBall, Nesterov
from fewsync.rules.muon import Muon
from fewsync.rules.rule import Rule

__all__ = [
    "SGD",
    "SGDM",
    "AMSGrad",
    "Adagrad",
    "Adam",
    "Adamom",
    "HeavyBall",
    "Muon",
    "Nesterov",
    "Rule",
    "SmoothAdam",
    "Yogi",
]
