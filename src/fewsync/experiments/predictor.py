"""Predictions from a trained model on new examples."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.storage import load_weights
from fewsync.data.encoder import Categories, Encoder
from fewsync.data.files import existing
from fewsync.experiments.config import anchored
from fewsync.runs.files import MODEL

if TYPE_CHECKING:
    import pandas as pd


class Predictor:
    """Applies a trained model to raw examples, and answers in your own labels and units.

    Args:
        model: A trained model, such as `result.model` or `result.client_model(3)`.
        encoder: The `encoder` of the `Splits` that the model was trained on. It turns raw examples
            into tensors, and the model's outputs into labels or quantities. With None, the
            predictor only holds the `model`, which you can call on tensors yourself.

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

    def __init__(self, model: nn.Module, encoder: Encoder | None) -> None:
        if not isinstance(encoder, Encoder | None):
            raise InputError(f"encoder must be a Splits' encoder, not {type(encoder).__name__}.")
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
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
        """Returns the predicted label or quantity for each example, in order.

        The result keeps the index of a DataFrame. For image files, the index holds their names, and
        otherwise it counts from 0. Images are converted to the size and channels of the training
        images. For text, the prediction is the next character.

        A table is checked against the training data. It is an error if a column is missing, if a
        numeric column holds a word or uses another unit, or if a % sign has been added or removed.

        A category that training never saw is encoded as all zeros, with a warning. It is an error
        if a column holds only unseen categories in 10 or more rows, or in 5 or more if those
        categories differ. A missing number is replaced by the training mean, with a warning if that
        column had no missing value in training. You also get a warning if most of a column lies
        more than 10 standard deviations from its training mean.

        A table without a header must have the same columns as the training table, with or without
        the target.

        Args:
            examples: Unscaled examples of the kind that the model was trained on. A table is a
                DataFrame or a file, with its columns in any order. Images are one image, a list or
                a folder. Arrays are an array, or an NPZ, NPY or LIBSVM file. Text is a file or a
                list of strings.
            sheet: The name of the sheet to read, if a workbook has several that could be meant.
            encoding: The encoding of a CSV or text file, such as "cp1252". The default is UTF-8.
            header: Whether a table's first row names its columns. The default is the setting that
                training used.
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
        """Returns each example's class probabilities, with one column for each label.

        The probabilities are the softmax of the model's scores. The arguments are those of
        `predict`.
        """
        table = _indexed(answers(self, examples, True, sheet, encoding, header), examples)
        assert self.encoder is not None
        assert isinstance(self.encoder.target, Categories)
        return table.iloc[:, 1:].set_axis(list(self.encoder.target.labels), axis="columns")

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Saves the model and the encoder in `folder`, for `fewsync.load` and `fewsync predict`.

        A built-in model, or an `nn.Sequential` of torch's own layers, loads by itself. For any
        other model, you pass the module or its code to `load`, since nothing is pickled. The
        wrappers of DistributedDataParallel and `torch.compile` are not saved.

        Under `torchrun`, one rank or every rank may call this. It returns once the file is whole.

        Args:
            folder: This is created if need be. It must not hold a run.
            overwrite: Pass True to replace another predictor that was saved in `folder`. No other
                file is ever replaced.

        Raises:
            InputError: If saving would lose a file, if the model does not fit the encoder, or if
                the model is sharded.
        """
        from fewsync.experiments.saving import save

        save(self.model, self.encoder, Path(folder).expanduser(), overwrite)


def load(run: str | os.PathLike[str], model: nn.Module | str | None = None) -> Predictor:
    """Returns a `Predictor` for a finished run, or from a folder that `Predictor.save` wrote.

    The training data is not needed. A run made from Python stores its weights, but not how its
    examples were encoded. Its predictor therefore has the trained `model`, and no `encoder`.

    Args:
        run: The folder of the run or of the saved predictor.
        model: A module to load the weights into, or the ``module:function`` that builds one. You
            must give this if the model is your own code, because fewsync never runs code merely
            because a folder names it.

    Raises:
        InputError: If the run is private and has personal tensors, if it needs a `model`, or if
            the command made it and its `encoder.json` is missing. The message says what to do.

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
    from fewsync.experiments.saving import restore
    from fewsync.experiments.user_code import find_model, is_code, not_trusted
    from fewsync.runs.descriptions import has_config, read_config

    folder = existing(run)
    if saved := trained.read_saved(folder):
        return Predictor(restore(folder, saved, model), saved.encoder)
    trained.check_trained(folder)
    trained.check_whole_model(folder)
    if not has_config(folder):
        if not isinstance(model, nn.Module):
            raise InputError(
                f"{folder} was made from Python, so only your code knows its model and its data. "
                "In Python, give the module to load the weights into: "
                "fewsync.load(run, MyModel()). For `fewsync predict`, save that model with "
                "fewsync.Predictor(model, encoder).save(folder)."
            )
        load_weights(model, folder / MODEL)
        return Predictor(model, None)
    encoder = trained.read_encoder(folder)
    if model is None:
        model = str(anchored(read_config(folder), folder).get("model"))
        if is_code(model):
            raise not_trusted(folder, model, " (in Python, as `model`)")
    if isinstance(model, str):
        with trained.seeded_for(folder / MODEL):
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
    """Returns a table of the predictions, followed by the probabilities if they are asked for.

    The index is each example's line, row or file.
    """
    import pandas as pd

    from fewsync.data.new_examples import read_new
    from fewsync.experiments.saving import outputs_of

    if predictor.encoder is None:
        raise InputError(
            "This predictor has no encoder, so it knows neither how to read examples nor what the "
            "model's outputs mean. A run made from Python stores none. Call predictor.model on "
            "your tensors, or use fewsync.Predictor(predictor.model, splits.encoder)."
        )
    target = predictor.encoder.target
    if probabilities and not isinstance(target, Categories):
        raise InputError("The model predicts a quantity, so it has no probabilities.")
    inputs, places = read_new(examples, predictor.encoder, sheet, encoding, header)
    outputs = outputs_of(predictor.model, inputs, target.width)
    if not (finite := outputs.isfinite().all(1)).all():
        place = places[int(finite.int().argmin())]
        raise FewsyncError(f"The model's answer for {places.name} {place} is not finite.")
    table = pd.DataFrame({"prediction": target.decode(outputs)}, places)
    if not (probabilities and isinstance(target, Categories)):
        return table
    names = [f"P({label})" for label in target.labels]
    return pd.concat([table, pd.DataFrame(outputs.softmax(1).numpy(), places, names)], axis=1)


def _indexed(table: "pd.DataFrame", examples: Any) -> "pd.DataFrame":
    import pandas as pd

    if isinstance(examples, pd.DataFrame | pd.Series):
        return table.set_axis(examples.index)
    return table if table.index.name == "file" else table.reset_index(drop=True)
