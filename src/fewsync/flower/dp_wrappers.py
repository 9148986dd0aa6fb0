"""Flower's wrappers for differential privacy, which clip state dicts and add noise to our result.

Their noise comes after the server's step, so it reaches the model but not the algorithm's state.
"""

import inspect
import traceback

from flwr.serverapp import strategy

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.flower.protocol import describe, logger
from fewsync.rounds.server import Server

CLIPPING_NORM = "clipping_norm"
"""The key of the config that Flower's clipping mods read."""

_WRAPPERS = (
    strategy.DifferentialPrivacyClientSideAdaptiveClipping,
    strategy.DifferentialPrivacyClientSideFixedClipping,
    strategy.DifferentialPrivacyServerSideAdaptiveClipping,
    strategy.DifferentialPrivacyServerSideFixedClipping,
)


def calling_wrapper() -> str | None:
    """The name of the wrapper that is configuring this round. Only the call stack shows it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_code.co_name == "configure_train" and frame.f_locals.get("self")
        if isinstance(caller, _WRAPPERS):
            return type(caller).__name__
    return None


def check_training(wrapper: str, server: Server, suits_stock_clients: bool) -> None:
    if not suits_stock_clients:
        raise InputError(
            f"{wrapper} clips state dicts, but {describe(server.algorithm)} needs more of a client "
            "than plain SGD. Use fewsync.FedAvg, with no clipping or weight decay of its own."
        )
    if server.state:
        logger.warning(
            "fewsync: %s. It shapes later rounds, so the wrapper's guarantee does not hold.",
            _state_has_no_noise(wrapper, server.algorithm),
        )


def check_saving(wrapper: str, server: Server, awaits_noise: bool) -> None:
    if server.state:
        raise InputError(
            f"{_state_has_no_noise(wrapper, server.algorithm)}. Saving it would undo the privacy. "
            "Use fewsync.FedAvg, or save only the arrays that the wrapper returns."
        )
    if awaits_noise:
        raise InputError(
            f"The strategy has yet to see the noise that {wrapper} adds. Save after "
            "configure_evaluate, as an evaluate_fn does."
        )


def _state_has_no_noise(wrapper: str, algorithm: Algorithm) -> str:
    return f"{wrapper} adds no noise to {type(algorithm).__name__}'s state on the server"
