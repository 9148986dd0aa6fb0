"""`simulate`, the entry point of the simulator."""

from contextlib import ExitStack
from typing import Any

import torch

from fewsync.core.declarations import declared_by
from fewsync.core.seeding import preserved_generators
from fewsync.engines.threads import at_most
from fewsync.simulation.checks import devices_for
from fewsync.simulation.options import Arguments
from fewsync.simulation.result import Result
from fewsync.simulation.run import Run
from fewsync.simulation.setup import build_parts


@declared_by(Arguments)
def simulate(given: dict[str, Any]) -> Result:
    """Trains a copy of `model` across simulated `clients`.

    In each round, a sample of the clients, called the cohort, starts from the server's weights x.
    Client i takes local steps on its own data, and reaches the weights yᵢ. The algorithm's server
    then steps along the mean change, in which client i has the weight wᵢ:

        Δ = Σᵢ wᵢ (yᵢ − x) / Σᵢ wᵢ

    Returns:
        A `Result`, which holds the trained model and the history.

    Raises:
        InputError: Before any training, if the arguments do not fit together.
        DivergedError: After five rounds in a row without a finite update. It is also raised if the
            last round has no finite update, and either the server has never stepped or the loss has
            grown a thousandfold. In other cases, a client whose update or loss is not finite is
            left out of that round, and keeps its old state.
        FewsyncError: If the engine fails a check and the run cannot start again on "loop". A run
            cannot start again if it is private, or if its model or your own objects have been
            changed during the run.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(10)]
        >>> model, algorithm = torch.nn.Linear(4, 3), fewsync.FedAdamom(lr=0.1)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, clients_per_round=4)
        >>> result.round, result.history[-1]["participants"]
        (5, 4)

    Batches:
        If the inputs are a tuple or a dict, they are unpacked as ``model(*inputs)`` or
        ``model(**inputs)`` when `forward` accepts that, and are otherwise passed as one argument.
        In a dict, the targets are under "labels", "label", "targets", "target" or "y". If it has
        none of those keys, the targets are under the key that `forward` does not take.

        fewsync takes a `DataLoader`'s data, `batch_size`, `shuffle`, `drop_last` and `collate_fn`,
        but never iterates over the loader, so its worker processes do not start. A sampler that
        only selects rows is respected. Other samplers, such as a weighted one, are refused, and so
        is an `IterableDataset`.

    Models:
        Hooks, parametrisations, pruning, TorchScript, tied weights and a `forward` that assigns
        its weights all act as in a plain loop.

        - The server takes the weighted mean of each buffer, and never applies its update rule to
          buffers. Integer buffers are rounded, and boolean buffers follow the majority. `forward`
          may create or resize buffers. A buffer that is sparse or not persistent is neither sent
          nor saved, so each client starts from its initial value.
        - A frozen parameter is not sent, unless `forward` writes to it. In that case it is treated
          as a buffer.
        - A missing gradient counts as zero, so weight decay and momentum still act.
        - Half-precision weights train as float32, and are returned in their own dtype. Complex
          weights are refused, and so is a mix of float32 and float64.
        - A layer in eval mode stays in eval mode during training. If the whole model is in eval
          mode, all of it is put in training mode.
        - If `forward` changes a Python value, such as a counter, the change lasts only until that
          client finishes its round.
        - If a hook refers to your model through a global variable, it acts on the copy during
          training. In `Result.model`, the hook refers to your original again, so load the result's
          weights into your own model.

    Scores:
        The loss and the accuracy are those of the whole set. Batching does not change them, even
        with class weights, a mask or ignored labels.

        There is one exception. A loss whose last operation is not a mean or a sum, such as the root
        of a mean, is averaged over batches if the sequences differ in length, or if the set has
        more than 32,768 examples or 256 MiB of outputs. Add such a loss to `metrics` to get its
        value on the whole set.

    The process:
        The run changes torch's thread count, and restores it afterwards. The threads that train
        clients treat float32 values under 1e-38 as zero. For a large or recurrent model that is not
        compiled, the run tells glibc to keep freed memory, and sets glibc's usual thresholds
        afterwards.
    """
    arguments = Arguments(**given)
    devices = devices_for(arguments.model, arguments.device, arguments)
    with (
        preserved_generators(*devices),
        torch.inference_mode(False),
        torch.enable_grad(),
        # Runs side by side would otherwise spin on each other's cores while they set up.
        at_most(arguments.workers if devices[0].type == "cpu" else "auto"),
        ExitStack() as stack,
    ):
        # A variable that held the parts would keep the first round's state in memory.
        run = Run(build_parts(arguments, given.keys(), devices, stack))
        return run.complete(arguments.progress)
