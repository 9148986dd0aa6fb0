"""A trained model at work on new examples."""

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.seeding import preserved_generators
from fewsync.core.storage import load_weights
from fewsync.data.encoder import Categories, Encoder
from fewsync.data.files import existing
from fewsync.runs.files import MODEL

if TYPE_CHECKING:
    import pandas as pd

_BATCH = 256


class Predictor:
    """A model that takes examples as the user has them, and answers in their labels and units.

    Args:
        model: A trained model, such as a `Result`'s `model` or `client_model(3)`.
        encoder: The `encoder` of the `Splits` that it was trained on.

    Examples:
        >>> import fewsync, pandas as pd
        >>> table = pd.DataFrame({"dose": [1.5, 2.5, 7.5, 8.5] * 9, "ill": [*"yynn"] * 9})
        >>> data = fewsync.data.read(table, target="ill")
        >>> model = fewsync.models.build("linear", (1,), 2)
        >>> result = fewsync.simulate(model, [data.train], fewsync.FedAvg(lr=1), rounds=9)
        >>> predictor = fewsync.Predictor(result.model, data.encoder)
        >>> predictor.predict(pd.DataFrame({"dose": [9, 2]})).tolist()
        ['n', 'y']
    """

    def __init__(self, model: nn.Module, encoder: Encoder) -> None:
        if not isinstance(encoder, Encoder):
            raise InputError(f"encoder must be a Splits' encoder, not {type(encoder).__name__}.")
        self.model = model
        self.encoder = encoder

    def predict(
        self,
        examples: Any,
        *,
        sheet: str | None = None,
        encoding: str | None = None,
        header: bool | None = None,
    ) -> "pd.Series[Any]":
        """A label or a quantity for each example, in order.

        The index is a DataFrame's own, or the names of pictures, or else counts from 0. Pictures
        take the size and channels of the training ones. For text, the answer is the next character.

        In a table, a missing column, a word among numbers, another unit, or a % sign that is gained
        or lost is an error. A new category becomes all zeros, with a warning, but a column with
        nothing else in 10 rows (or in 5, if they differ) is an error. An empty number becomes the
        training mean, with a warning if no training row was empty there. A column that is mostly
        over 10 deviations from its training mean gets a warning too. A table without a header has
        the columns of training, with or without the target.

        Args:
            examples: Of the kind that the model was trained on, and not scaled. A DataFrame or a
                table's file, with the columns in any order; a picture, a list or a folder of
                them; an array, or an NPZ, NPY or LIBSVM file; a text file, or a list of strings.
            sheet: The name of a workbook's sheet, if several could be meant.
            encoding: That of a CSV or text file, such as "cp1252". By default UTF-8.
            header: Whether a table's first row names its columns. By default, as in training.
        """
        table = answers(self, examples, False, sheet, encoding, header)
        return _indexed(table, examples)["prediction"]

    def predict_proba(
        self,
        examples: Any,
        *,
        sheet: str | None = None,
        encoding: str | None = None,
        header: bool | None = None,
    ) -> "pd.DataFrame":
        """The softmax of the model's scores, with a column for each label. See `predict`."""
        table = _indexed(answers(self, examples, True, sheet, encoding, header), examples)
        assert isinstance(self.encoder.target, Categories)
        return table.iloc[:, 1:].set_axis(list(self.encoder.target.labels), axis="columns")


def load(run: str | os.PathLike[str], model: nn.Module | str | None = None) -> Predictor:
    """The trained model of a run that the command made. It needs none of the training data.

    Args:
        run: The run's folder.
        model: A module to put the weights in, or the ``module:function`` that makes one. It is
            needed unless the run used a built-in model: code that a folder names is never run.

    Raises:
        InputError: If the run was made from Python, is private with personal tensors, needs a
            `model`, or lacks its `encoder.json`. The message says what to do.

    Examples:
        >>> import subprocess, sys, fewsync, pandas as pd
        >>> table = pd.DataFrame({"dose": [1.5, 2.5, 7.5, 8.5] * 9, "ill": [*"yynn"] * 9})
        >>> table.to_csv("doses.csv", index=False)
        >>> command = "fewsync run --data doses.csv --target ill --clients 2 --rounds 20 --out run"
        >>> _ = subprocess.run([sys.executable, "-m", *command.split()], check=True)
        >>> fewsync.load("run").predict(pd.DataFrame({"dose": [9, 2]})).tolist()
        ['n', 'y']
    """
    # These import pydantic, which `import fewsync` does without.
    from fewsync.experiments import trained
    from fewsync.experiments.config import anchored
    from fewsync.experiments.user_code import find_model, is_code, not_trusted
    from fewsync.runs.descriptions import has_config, read_config

    folder = existing(run)
    trained.check_trained(folder)
    if not has_config(folder):
        raise InputError(
            f"{folder} was made from Python, so only your code knows its model and its data. Load "
            f"its {MODEL} into the model, then use fewsync.Predictor(model, splits.encoder)."
        )
    trained.check_whole_model(folder)
    encoder = trained.read_encoder(folder)
    if model is None:
        model = str(anchored(read_config(folder), folder).get("model"))
        if is_code(model):
            raise not_trusted(folder, model, " (in Python, as `model`)")
    if isinstance(model, str):
        with preserved_generators():
            model = find_model(model, encoder.inputs.shape, encoder.outputs)
    load_weights(model, folder / MODEL)
    return Predictor(model, encoder)


def answers(
    predictor: Predictor,
    examples: Any,
    probabilities: bool,
    sheet: str | None,
    encoding: str | None,
    header: bool | None,
) -> "pd.DataFrame":
    """The prediction and then any probabilities, by each example's line, row or file."""
    import pandas as pd

    from fewsync.data.new_examples import read_new

    target = predictor.encoder.target
    if probabilities and not isinstance(target, Categories):
        raise InputError("The model predicts a quantity, so it has no probabilities.")
    inputs, places = read_new(examples, predictor.encoder, sheet, encoding, header)
    outputs = _outputs(predictor.model, inputs, target.width)
    if not (finite := outputs.isfinite().all(1)).all():
        place = places[int(finite.int().argmin())]
        raise FewsyncError(f"The model's answer for {places.name} {place} is not finite.")
    table = pd.DataFrame({"prediction": target.decode(outputs)}, places)
    if not (probabilities and isinstance(target, Categories)):
        return table
    names = [f"P({label})" for label in target.labels]
    return pd.concat([table, pd.DataFrame(outputs.softmax(1).numpy(), places, names)], axis=1)


@torch.no_grad()
def _outputs(model: nn.Module, inputs: Tensor, width: int) -> Tensor:
    weight = next((each for each in model.parameters() if each.is_floating_point()), inputs)
    device, dtype = weight.device, weight.dtype if inputs.is_floating_point() else inputs.dtype
    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        # A model that squeezes its output drops the axis of a batch of one.
        batches = [
            model(x.to(device, dtype)).cpu().reshape(len(x), -1) for x in inputs.split(_BATCH)
        ]
    finally:
        for part, mode in modes:  # Parents come first, and set their children too.
            part.train(mode)
    if batches[0].shape[1] != width:
        raise InputError(f"The model gives {batches[0].shape[1]} scores an example, not {width}.")
    return torch.cat(batches).double()


def _indexed(table: "pd.DataFrame", examples: Any) -> "pd.DataFrame":
    import pandas as pd

    if isinstance(examples, pd.DataFrame | pd.Series):
        return table.set_axis(examples.index)
    return table if table.index.name == "file" else table.reset_index(drop=True)
