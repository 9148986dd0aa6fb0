"""FedJAX's federated averaging, on its jit or its pmap backend."""

import fedjax
import haiku as hk
import jax
import numpy as np
from jax._src import api
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from benchmarks.speed import arrays
from benchmarks.speed.runners.jax_models import MODELS
from benchmarks.speed.runners.job import Clock, Job, Score

Batch = dict[str, np.ndarray]


def load(job: Job, split: str) -> Batch:
    inputs, targets = arrays.load(job.arrays, split)
    if inputs.dtype == np.int64:  # JAX would otherwise narrow every batch
        inputs = inputs.astype(np.int32)
    return {"x": inputs, "y": targets.astype(np.int32)}


def select(examples: Batch, rows: slice) -> Batch:
    return {name: values[rows] for name, values in examples.items()}


def score(model: fedjax.Model, params: hk.Params, test: Batch) -> Score:
    predict = jax.jit(model.apply_for_eval)
    batches = fedjax.ClientDataset(test).batch(batch_size=50)
    logits = np.concatenate([predict(params, batch) for batch in batches])
    accuracy = np.mean(logits.argmax(1) == test["y"])
    return Score(float(accuracy), float(cross_entropy(logits, test["y"]).mean()))


def configure(job: Job) -> None:
    # FedJAX still calls these by the names that JAX has since removed.
    jax.tree_map, jax.tree_leaves = jax.tree.map, jax.tree.leaves
    jax.device_put_sharded = api.device_put_sharded
    jax.device_put_replicated = api.device_put_replicated
    if job.variant == "pmap":
        jax.config.update("jax_num_cpu_devices", job.parallel_clients)
        fedjax.set_for_each_client_backend("pmap")


def run(job: Job) -> None:
    configure(job)
    workload = job.workload
    train = load(job, "train")
    clients = {b"%d" % i: select(train, rows) for i, rows in enumerate(workload.client_rows())}
    sampler = fedjax.client_samplers.UniformGetClientSampler(
        fedjax.InMemoryFederatedData(clients), workload.cohort, seed=0
    )
    model = fedjax.create_model_from_haiku(
        hk.transform(lambda batch: MODELS[workload.model](batch["x"])),
        sample_batch=select(train, slice(1)),
        train_loss=lambda batch, logits: cross_entropy(logits, batch["y"]),
    )
    local_optimizer = {"sgd": fedjax.optimizers.sgd, "adam": fedjax.optimizers.adam}
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        fedjax.model_grad(model),
        client_optimizer=local_optimizer[workload.optimizer](workload.lr),
        server_optimizer=fedjax.optimizers.sgd(1.0),
        client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(
            batch_size=workload.batch_size, num_epochs=workload.epochs, seed=0
        ),
    )
    state = algorithm.init(jax.jit(model.init)(jax.random.PRNGKey(0)))
    clock = Clock(job)
    for _ in range(workload.rounds):
        state, _ = algorithm.apply(state, sampler.sample())
        if job.variant == "pmap":  # today's pmap leaves a device axis that FedJAX expects gone
            state = jax.tree.map(lambda leaf: leaf[0], state)
        jax.block_until_ready(state.params)
        clock.tick()
    clock.report(score(model, state.params, load(job, "test")), "fedjax", "jax")


if __name__ == "__main__":
    run(Job.receive())
