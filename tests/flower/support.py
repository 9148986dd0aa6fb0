"""A federation in one process, and the two kinds of client."""

import copy

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

import fewsync
from fewsync.flower import Strategy, from_record, to_record, train

STEPS = 3

# Flower makes no message outside a run until it is told whose it is.
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


class Grid:
    """As much of Flower's `Grid` as a strategy uses. Node 100 + i runs ``apps[i]``."""

    def __init__(self, apps):
        self.apps = dict(enumerate(apps, start=100))
        self.contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in self.apps}
        self.sent = []
        """The messages of each exchange."""

    def get_node_ids(self):
        return list(self.apps)

    def send_and_receive(self, messages, timeout=None):
        if messages := list(messages):
            self.sent.append(messages)
        replies = (self._deliver(message, message.metadata.dst_node_id) for message in messages)
        return [reply for reply in replies if reply is not None]

    def _deliver(self, message, node):
        return self.apps[node](message, self.contexts[node])


def reply_with(message, state_dict, examples=1, **metrics):
    metrics = MetricRecord({"num-examples": examples, **metrics})
    content = RecordDict({"arrays": to_record(state_dict), "metrics": metrics})
    return Message(content, reply_to=message)


def stock_client(model, data):
    """Full-batch SGD, written as Flower's tutorials do. It uses nothing of fewsync."""

    def app(message, context):
        local = copy.deepcopy(model)
        local.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(local.parameters(), lr=message.content["config"]["lr"])
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = F.cross_entropy(local(data[0]), data[1])
            loss.backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": len(data[1]), "loss": loss.item()})
        content = RecordDict({"arrays": ArrayRecord(local.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def stock_grid(model, clients):
    return Grid([stock_client(model, data) for data in clients])


def fewsync_client(algorithm, model, data):
    def app(message, context):
        local, size = copy.deepcopy(model), len(data[1])
        return train(message, context, algorithm, local, [data], examples=size, local_steps=STEPS)

    return app


def fewsync_grid(algorithm, model, clients):
    return Grid([fewsync_client(algorithm, model, data) for data in clients])


def strategy_for(algorithm, model, **options):
    defaults = {"fraction_evaluate": 0, "min_train_nodes": 1, "min_available_nodes": 1}
    return Strategy(algorithm, model, **defaults | options)


def with_arrays(model, arrays):
    model = copy.deepcopy(model)
    model.load_state_dict(from_record(arrays))
    return model


def federate(algorithm, model, grid, rounds, **options):
    """The model after `rounds` on Flower."""
    strategy = strategy_for(algorithm, model, **options)
    return with_arrays(model, strategy.start(grid, to_record(model.state_dict()), rounds).arrays)


def simulate(algorithm, model, clients, rounds, **options):
    """The simulator's counterpart of the clients above."""
    options |= {"local_steps": STEPS, "batch_size": None, "engine": "loop", "workers": 1}
    return fewsync.simulate(model, clients, algorithm, rounds=rounds, **options)


def first_messages(strategy, model, nodes):
    arrays, grid = to_record(model.state_dict()), Grid([None] * nodes)
    return strategy.configure_train(1, arrays, ConfigRecord(), grid)


def shifted(state_dict, by):
    return {name: value + by for name, value in state_dict.items()}
