"""The public names. They load on first use, so that `fewsync --help` does not import torch."""

from fewsync import algorithms, data, models, robust, rules
from fewsync.algorithms.asynchronous import FADAS, FedBuff
from fewsync.algorithms.catalogue import algorithm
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
from fewsync.algorithms.local_steps import Composed, LocalSteps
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
from fewsync.comparing import Comparison, compare
from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.transport import SyncError
from fewsync.distributed.optimizer import LocalOptimizer
from fewsync.distributed.topology import init_process_group
from fewsync.experiments.predictor import Predictor, load
from fewsync.rounds.lora import LoRA
from fewsync.rounds.privacy import Privacy
from fewsync.simulation.result import DivergedError, Result
from fewsync.simulation.samplers import PowerOfChoice
from fewsync.simulation.simulate import simulate
from fewsync.simulation.tensorboard import TensorBoard

__all__ = [
    "DESLOC",
    "FADAS",
    "FAFED",
    "MOON",
    "SCAFFOLD",
    "Algorithm",
    "Comparison",
    "Composed",
    "DiLoCo",
    "Ditto",
    "DivergedError",
    "FedAdagrad",
    "FedAdam",
    "FedAdamW",
    "FedAdamom",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedCAda",
    "FedCM",
    "FedDyn",
    "FedExP",
    "FedMuon",
    "FedNova",
    "FedProx",
    "FedSAM",
    "FedVARP",
    "FedYogi",
    "FewsyncError",
    "InputError",
    "LoRA",
    "LocalAdam",
    "LocalAdamom",
    "LocalMuon",
    "LocalOptimizer",
    "LocalSGDM",
    "LocalSteps",
    "MinibatchAdam",
    "MinibatchSGD",
    "MinibatchSGDM",
    "PowerOfChoice",
    "Predictor",
    "Privacy",
    "QFedAvg",
    "Result",
    "SparseLoCo",
    "SyncError",
    "TensorBoard",
    "algorithm",
    "algorithms",
    "compare",
    "data",
    "init_process_group",
    "load",
    "models",
    "robust",
    "rules",
    "simulate",
]
