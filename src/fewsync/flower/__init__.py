"""Runs fewsync's algorithms on Flower, with a server strategy and a client training function.

In a round, `Strategy.configure_train` sends each node the model and its instructions, `train`
replies with the algorithm's update, and `Strategy.aggregate_train` checks the replies, averages
them and steps the server.
"""

try:
    import flwr.serverapp.strategy  # noqa: F401
except ImportError as error:
    raise ImportError("fewsync.flower needs Flower. Run: pip install 'fewsync[flower]'") from error

from fewsync.flower.client import client_model, train
from fewsync.flower.records import from_record, to_record
from fewsync.flower.strategy import Strategy

__all__ = ["Strategy", "client_model", "from_record", "to_record", "train"]
