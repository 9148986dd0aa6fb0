"""The built-in algorithms, by name."""

from dataclasses import fields
from typing import Any

from fewsync.algorithms.asynchronous import FADAS, FedBuff
from fewsync.algorithms.ditto import Ditto
from fewsync.algorithms.drift_control import SCAFFOLD, FedCM, FedDyn, FedProx
from fewsync.algorithms.fafed import FAFED
from fewsync.algorithms.fedadamw import FedAdamW
from fewsync.algorithms.fedmuon import FedMuon
from fewsync.algorithms.fedsam import FedSAM
from fewsync.algorithms.fedvarp import FedVARP
from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.local_muon import LocalMuon
from fewsync.algorithms.local_optimizers import (
    DESLOC,
    DiLoCo,
    FedCAda,
    LocalAdam,
    LocalAdamom,
    LocalSGDM,
)
from fewsync.algorithms.minibatch import MinibatchAdam, MinibatchSGD, MinibatchSGDM
from fewsync.algorithms.moon import MOON
from fewsync.algorithms.qfedavg import QFedAvg
from fewsync.algorithms.server_optimizers import (
    FedAdagrad,
    FedAdam,
    FedAdamom,
    FedAvg,
    FedAvgM,
    FedYogi,
)
from fewsync.algorithms.server_steps import FedExP, FedNova
from fewsync.algorithms.sparseloco import SparseLoCo
from fewsync.core.errors import unknown_name

ALGORITHMS: dict[str, type[Algorithm]] = {
    "local-sgd": FedAvg,
    "local-sgdm": LocalSGDM,
    "local-adam": LocalAdam,
    "minibatch-sgd": MinibatchSGD,
    "minibatch-sgdm": MinibatchSGDM,
    "minibatch-adam": MinibatchAdam,
    "fedadamom": FedAdamom,
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedadagrad": FedAdagrad,
    "fedyogi": FedYogi,
    "fafed": FAFED,
    "fedcada": FedCAda,
    "fadas": FADAS,
    "local-adamom": LocalAdamom,
    "diloco": DiLoCo,
    "sparseloco": SparseLoCo,
    "des-loc": DESLOC,
    "local-muon": LocalMuon,
    "fedmuon": FedMuon,
    "fedadamw": FedAdamW,
    "fedprox": FedProx,
    "scaffold": SCAFFOLD,
    "fedbuff": FedBuff,
    "feddyn": FedDyn,
    "fednova": FedNova,
    "fedsam": FedSAM,
    "fedcm": FedCM,
    "fedexp": FedExP,
    "fedvarp": FedVARP,
    "qfedavg": QFedAvg,
    "moon": MOON,
    "ditto": Ditto,
}


def algorithm(name: str, /, **settings: Any) -> Algorithm:
    """Makes a built-in algorithm from its name.

    Args:
        name: This names the algorithm, such as "fedadamom" or "local-adam". `fewsync list` prints
            all the names.
        **settings: These are passed to the algorithm's class.

    Returns:
        The algorithm, equal to one made from its class.

    Raises:
        InputError: If the name or a setting is unknown, or a value is out of range.

    Examples:
        >>> import fewsync
        >>> fewsync.algorithm("fedadamom", lr=0.05) == fewsync.FedAdamom(lr=0.05)
        True
    """
    if name not in ALGORITHMS:
        raise unknown_name("algorithm", name, ALGORITHMS)
    return configured(ALGORITHMS[name], settings)


def configured(cls: type[Algorithm], settings: dict[str, Any]) -> Algorithm:
    """Returns `cls(**settings)`, or raises a helpful error if a setting is misspelt."""
    valid = [field.name for field in fields(cls)]
    for setting in settings:
        if setting not in valid:
            raise unknown_name(f"{cls.__name__} setting", setting, valid)
    return cls(**settings)
