"""A site's side of a study: its answers to the server, and its log of all that it sends."""

import json
import math
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from torch import Tensor

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.files import locked, replace_text
from fewsync.core.state import State
from fewsync.data import summaries
from fewsync.data.encoder import Encoder
from fewsync.data.options import ReadOptions
from fewsync.data.spellings import fold
from fewsync.data.splits import Splits
from fewsync.deployment.client import SiteClient, Trained
from fewsync.deployment.messages import AVERAGED, MAX_SUMMED, Content, weights_in
from fewsync.deployment.secure_sum import Masks, Words, fingerprint, to_fixed
from fewsync.deployment.study import Study
from fewsync.deployment.supernode import Credentials, Disconnected
from fewsync.engines.accumulator import Stat
from fewsync.experiments.predictor import Predictor
from fewsync.experiments.problem import read_options
from fewsync.experiments.trained import encoder_in
from fewsync.experiments.user_code import is_code
from fewsync.rounds.privacy import NOT_PRIVATE
from fewsync.runs.files import MODEL
from fewsync.runs.folder import Record
from fewsync.runs.private import private_folder
from fewsync.simulation.run import round_progress

LOG = "sent.jsonl"
_RETRY_SECONDS, _REMINDER_SECONDS = 0.5, 60
_SECONDS_AFTER_THE_END = 20
"""How long a site that has finished a run looks for a server that has begun another."""


def join(study: Study, data: str, min_rows: int, say: Callable[[str], None]) -> str:
    """Takes part in `study` with the site's own `data` until it ends, and returns a summary."""
    with locked(study.folder), ExitStack() as stack:
        credentials = Credentials(study)
        site = Site(study, data, min_rows, say, stack)
        if site.finished:
            say(
                f"This site has finished a run, and waits {_SECONDS_AFTER_THE_END} s for a new one."
            )
        began, said_at = time.monotonic(), -math.inf
        while site.ending is None:
            try:
                with credentials.connected() as node:
                    say(f"Connected to {study.address} as {study.about.site}.")
                    site.is_greeted, said_at = False, -math.inf
                    while site.ending is None:
                        node.answer_next(site.answer)
            except Disconnected as error:
                now = time.monotonic()
                if site.finished and now - began > _SECONDS_AFTER_THE_END:
                    site.ending = site.finished["summary"]
                elif not (site.finished or site.ending) and now - said_at > _REMINDER_SECONDS:
                    say(f"Waiting for the server at {study.address} ({error}).")
                    said_at = now
                time.sleep(_RETRY_SECONDS)
    if isinstance(site.ending, FewsyncError):
        raise site.ending
    return site.ending


def check(study: Study, data: str, min_rows: int, say: Callable[[str], None]) -> str:
    """Checks the site's key and its `data` without connecting, and returns what it would send."""
    Credentials(study)
    with ExitStack() as stack:
        return Site(study, data, min_rows, say, stack).preview()


class Site:
    """Answers the server's requests, with one method for each kind.

    What a site may send follows from its own copy of the study, and never from a request. Its
    errors stay with it, since they may quote its data.
    """

    def __init__(
        self, study: Study, data: str, min_rows: int, say: Callable[[str], None], stack: ExitStack
    ) -> None:
        self._study, self._data, self._min_rows, self._say = study, data, min_rows, say
        self._name, self._sites = str(study.about.site), study.about.sites
        self._options, self._private = read_options(study.config), private_folder(study.folder)
        self._run = stack.enter_context(ExitStack())
        self._started: tuple[str, Encoder] | None = None
        self._received: State = {}
        self._scores: Record = {}
        self.is_greeted = False
        self.ending: str | FewsyncError | None = None
        """The summary of the study once it has ended, or the error that ended it."""
        self.finished: dict[str, str] = self._stored("finished.json") or {}
        """The id and the summary of the last run, if this site has seen it end."""
        # The data is checked before the site connects.
        if study.declared_encoder is None:
            self._columns = summaries.column_names(data, self._options, self._name)
        else:
            self._splits = self._read(study.declared_encoder)

    def _stored(self, name: str) -> Any:
        path = self._private / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else None
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error

    def _read(self, encoder: Encoder) -> Splits:
        splits = summaries.read_site(self._data, self._options.applying(encoder), self._name)
        for note in splits.notes:
            self._say(note)
        return splits

    def answer(self, request: Content) -> Content:
        """Returns the reply to `request`, after writing it into the site's log."""
        methods = {
            each.__name__: each
            for each in (self.greet, self.name_columns, self.summarise, self.start, self.train)
        } | {each.__name__: each for each in (self.upload, self.score, self.finish, self.stop)}
        if self.is_greeted or request.kind in ("greet", "stop"):
            # The server leaves out the tensors that it has sent before.
            same = {name: self._received[name] for name in request.unchanged}
            request = replace(request, tensors=request.tensors | same)
            self._received |= request.tensors
            reply = methods[request.kind](request)
        else:
            reply = Content("ungreeted")
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "kind": reply.kind}
        entry |= {name: value for name, value in request.fields.items() if name == "round"}
        shapes = {name: list(value.shape) for name, value in reply.tensors.items()}
        with (self._study.folder / LOG).open("a", encoding="utf-8") as log:
            log.write(json.dumps(entry | {"fields": reply.fields, "tensors": shapes}) + "\n")
        return reply

    def greet(self, request: Content) -> Content:
        """Checks that the server has the same study, and sends a public key and a new salt."""
        if differences := self._study.differences(request.fields["identity"]):
            raise InputError(
                f"The server's study differs from {self._study.folder} in: {differences}. Both "
                "sides need the same release of fewsync, and their folders as deploy wrote them."
            )
        if (secret := self._stored("mask-key.json")) is None:
            secret = X25519PrivateKey.generate().private_bytes_raw().hex()
            replace_text(self._private / "mask-key.json", json.dumps(secret))
        self._masks = Masks(X25519PrivateKey.from_private_bytes(bytes.fromhex(secret)))
        self.is_greeted, self._received = True, {}
        fields = {"key": self._masks.public_key.hex(), "salt": self._masks.salt.hex()}
        return Content("greet", fields)

    def name_columns(self, request: Content) -> Content:
        self._check_has_no_schema()
        return Content("name_columns", {"columns": self._columns})

    def summarise(self, request: Content) -> Content:
        """Sends the statistics from which the server builds the schema."""
        self._check_has_no_schema()
        task, categorical, columns = (request.fields[n] for n in ("task", "categorical", "columns"))
        ours, theirs = ({fold(name): name for name in each} for each in (self._columns, columns))
        if differences := [
            *(f"lacks the column {theirs[key]!r}" for key in theirs if key not in ours),
            *(
                f"has a column {ours[key]!r} that most sites lack"
                for key in ours
                if key not in theirs
            ),
        ]:
            raise InputError(
                f"{self._data} {', and '.join(differences)}. Correct the file and join again, or "
                "have the study deployed again with --set ignore=COLUMN."
            )
        options = replace(self._options, task=task, categorical=tuple(categorical))
        return Content("summarise", {"summary": self._summarised(options)})

    def _summarised(self, options: ReadOptions) -> dict[str, Any]:
        return summaries.summarise(self._data, options, self._name, min_rows=self._min_rows)

    def preview(self) -> str:
        """Returns what the site would send about its data before training."""
        if self._study.declared_encoder is not None:
            return f"{self._data} fits the study's schema, so the site sends no summary of it."
        summary = json.dumps(self._summarised(self._options), indent=2, ensure_ascii=False)
        return f"{summary}\nThe site would send this summary of {self._data}."

    def _check_has_no_schema(self) -> None:
        if self._study.declared_encoder is not None:
            raise FewsyncError("The server asked for statistics, although the study has a schema.")

    def start(self, request: Content) -> Content:
        """Agrees on the masks, builds the model, and sends the site's number of examples."""
        study, fields = self._study, request.fields
        if study.about.secure_sums and "keys" in fields:  # They are left out at the very end.
            self._agree(fields["keys"], fields["salts"])
        encoder = study.declared_encoder or encoder_in(fields["encoder"])
        if self._started != (fields["run"], encoder):
            if study.declared_encoder is None:
                self._splits = self._read(encoder)
            self._run.close()
            path = self._private / "checkpoint.safetensors"
            self._client = SiteClient(study, self._splits, path, fields["run"], self._run)
            self._show: Callable[[Record], None] | None = None
            self._started = fields["run"], encoder
            if self.finished.get("run") != fields["run"]:
                self._note_finished({})
        if self._client.model_identity != fields["model"]:
            raise InputError(
                "This site's model differs from the server's, in its layers or in its frozen "
                "weights. Install the same versions of the packages that build it. If its frozen "
                "weights are random, deploy the study with start_from."
            )
        is_private = self._client.options.privacy is not None
        examples = None if is_private else self._client.examples
        return Content("start", {"examples": examples, "engine": self._client.engine})

    def _agree(self, keys: list[str], salts: list[str]) -> None:
        """Derives the masks' keys. Refuses other public keys than those that people compared."""
        known, path = self._stored("known-keys.json"), self._private / "known-keys.json"
        if len(keys) != len(self._sites):
            raise FewsyncError("The server's list of keys is not one for each site.")
        if changed := [
            s for s, a, b in zip(self._sites, keys, known or keys, strict=True) if a != b
        ]:
            raise InputError(
                f"The server lists a new key for {', '.join(changed)}. Either that site has lost "
                "its files, or the server is swapping keys in order to read this site's updates. "
                f"If the site confirms the first, delete {path}, join again, and compare the "
                "fingerprints."
            )
        public, fresh = (list(map(bytes.fromhex, each)) for each in (keys, salts))
        self._masks.agree(public, fresh, self._sites.index(self._name))
        replace_text(path, json.dumps(keys))
        if self._started is None:
            self._say(f"Every site must see this fingerprint of the keys: {fingerprint(public)}")

    def _note_finished(self, finished: dict[str, str]) -> None:
        self.finished = finished
        replace_text(self._private / "finished.json", json.dumps(finished))

    def _on_device(self, request: Content) -> Content:
        device = self._client.device
        return replace(request, tensors={n: v.to(device) for n, v in request.tensors.items()})

    def train(self, request: Content) -> Content:
        """Trains for a round. Under secure sums, the update itself follows in `upload`."""
        began, number = time.perf_counter(), request.fields["round"]
        trained = self._client.train(self._on_device(request))
        if self._show is None:
            self._show = round_progress(self._run, self._client.options.rounds, number - 1)
        loss = trained.stats[Stat.LOSS]
        record = {"round": number, "seconds": time.perf_counter() - began}
        self._show(record | ({} if math.isnan(loss) else {"train_loss": loss}))
        if self._client.options.example_privacy:  # A count of steps would reveal the size.
            stats = [0 if n == Stat.GRADIENTS else value for n, value in enumerate(trained.stats)]
            trained = trained._replace(stats=stats)
        if not self._study.about.secure_sums:
            return Content("train", {"stats": trained.stats} | trained.spent, trained.update)
        self._update, self._share = dict(sorted(trained.update.items())), request.fields["share"]
        try:
            words = to_fixed(self._to_be_summed(trained), MAX_SUMMED, len(self._sites))
        except OverflowError:
            return Content("diverged")
        forms = {n: [list(v.shape), str(v.dtype)] for n, v in self._update.items()}
        return Content("train", {"forms": forms} | trained.spent, self._masked([words]))

    def _to_be_summed(self, trained: Trained) -> np.ndarray:
        """Returns the site's terms of the sums that `Sites._train_securely` describes."""
        if not trained.stats[Stat.WEIGHT]:
            raise OverflowError("the update is not finite")
        stats = np.array(trained.stats)[AVERAGED]
        weighted = [*np.where(np.isnan(stats), 0, stats), *~np.isnan(stats)]
        largest = [v.abs().max().item() if v.numel() else 0 for v in self._update.values()]
        gradients = trained.stats[Stat.GRADIENTS]
        return np.array([gradients, *(self._share * x for x in [*weighted, *largest])])

    def upload(self, request: Content) -> Content:
        """Sends the site's share of the update, masked."""

        def fixed(value: Tensor, bound: float) -> Words:
            share = value.cpu().double().numpy() * self._share
            return to_fixed(np.atleast_1d(share), bound, len(self._sites))

        pairs = zip(self._update.values(), request.fields["bounds"], strict=True)
        return Content("upload", {}, self._masked([fixed(*pair) for pair in pairs]))

    def _masked(self, parts: list[Words]) -> State:
        return {"masked": torch.from_numpy(self._masks.masked(parts))}

    def score(self, request: Content) -> Content:
        """Scores the server's model on the site's held-out rows."""
        fields, client = request.fields, self._client
        weights = weights_in(self._on_device(request).tensors)
        scores = client.scores(weights, fields["round"], fields["counted"])
        self._scores = {f"{s}_{n}": v for s, values in scores.items() for n, v in values.items()}
        if client.options.example_privacy is not None:  # No noise covers the held-out rows.
            return Content("score", {"scores": {}})
        shared = {
            split: values | {"rows": client.rows[split]}
            for split, values in scores.items()
            if client.rows[split] >= self._min_rows
        }
        return Content("score", {"scores": shared})

    def finish(self, request: Content) -> Content:
        """Saves the site's final model."""
        assert self._started is not None
        (run, encoder), fields, folder = self._started, request.fields, self._study.folder
        if not self.finished:
            self.score(request)
            model = self._client.model(
                weights_in(self._on_device(request).tensors), fields["counted"]
            )
            names = (folder / ("model" if n == 1 else f"model-{n}") for n in count(1))
            place = next(path for path in names if not (path / MODEL).exists())
            Predictor(model, encoder).save(place)
            self._note_finished({"run": run, "summary": self._summary(place)})
        self.ending = self.finished["summary"]
        return Content("finish")

    def _summary(self, model: Path) -> str:
        lines = {"study": f"{self._study.about.name}, as {self._name}, has ended"}
        for name, value in self._scores.items():
            form = ".2%" if name.endswith("accuracy") else ".4f"
            lines[name.replace("_", " ")] = f"{value:{form}} on this site's rows"
        if (spent := self._client.spent) and (privacy := self._client.options.privacy):
            label = f" ({NOT_PRIVATE}: anyone can subtract the noise)" * privacy.repeatable
            lines["privacy"] = f"epsilon {spent['epsilon']:.4g} for each example here{label}"
        own = ["--model", name] if is_code(name := self._study.config.model or "") else []
        lines["use the model"] = shlex.join(["fewsync", "predict", str(model), "NEW_DATA", *own])
        lines["log"] = str(self._study.folder / LOG)
        width = max(map(len, lines))
        return "\n".join(f"{name:<{width}}  {text}" for name, text in lines.items())

    def stop(self, request: Content) -> Content:
        self.ending = FewsyncError(f"The server has stopped the study. {request.fields['reason']}")
        return Content("stop")
