"""The server's side of a study: runs the rounds on the sites, and writes an ordinary run folder."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewsync.adapters.batch import CPU, Batch
from fewsync.adapters.replica import Replica
from fewsync.core.errors import InputError
from fewsync.core.files import replace_text
from fewsync.core.layout import structure_of
from fewsync.core.settings import settings_of
from fewsync.core.state import cloned
from fewsync.core.storage import load_checkpoint
from fewsync.core.transport import Transport
from fewsync.data.encoder import Arrays, Categories, Characters, Encoder
from fewsync.data.preprocessing.pipeline import suitable_model
from fewsync.data.preprocessing.targets import class_names
from fewsync.data.schema import schema_text
from fewsync.deployment.messages import Content, model_identity
from fewsync.deployment.sites import SiteDiverged, Sites
from fewsync.deployment.study import SCHEMA, Study, options_of
from fewsync.deployment.superlink import superlink
from fewsync.experiments.config import RunConfig
from fewsync.experiments.problem import loss_for, starting_model
from fewsync.experiments.resolving import algorithm_of
from fewsync.experiments.runner import stored_fields
from fewsync.experiments.trained import encoder_text, read_encoder
from fewsync.rounds.personal import personalise
from fewsync.rounds.privacy import NOT_PRIVATE
from fewsync.rounds.server import Server
from fewsync.runs.descriptions import ClientOutcome, Outcome, write_outcome
from fewsync.runs.folder import Record, RunFolder, checkpoint_of
from fewsync.runs.history import first_rounds
from fewsync.simulation.aggregation import Aggregation
from fewsync.simulation.checkpoints import SEEDED_NOISE
from fewsync.simulation.client_models import summarised
from fewsync.simulation.lora import Averaging
from fewsync.simulation.model import RunModel
from fewsync.simulation.result import DivergedError, Result
from fewsync.simulation.round import RoundRunner
from fewsync.simulation.run import round_progress
from fewsync.simulation.schedule import make_schedule
from fewsync.simulation.state import RunState, Weights, pack, unpack
from fewsync.simulation.stopping import Stopping, divergence

logger = logging.getLogger("fewsync")

SiteScores = Sequence[dict[str, dict[str, float]]]


def serve(
    study: Study, out: Path, address: tuple[str, int], say: Callable[[str], None]
) -> tuple[RunConfig, Result]:
    """Runs `study` into the folder `out`, or goes on with its run there, until the study ends."""
    options = options_of(study.config)
    with ExitStack() as stack:
        folder = RunFolder(out, options.privacy is not None)
        stack.enter_context(folder.claimed(resume=True))
        saved = load_checkpoint(path) if (path := checkpoint_of(out)).exists() else None
        if saved and saved[1].get("identity", {}).get("the study") != study.identity:
            raise InputError(
                f"{out} holds another run, or this study's from before an edit to its files. Use "
                "another --out, or undo the edit."
            )
        link = stack.enter_context(superlink(study, address, say))
        say(f"Serving {study.about.name} at {study.address}, into {out}")
        sites = Sites(study, link, options)
        try:
            encoder = read_encoder(out) if saved else study.declared_encoder
            if encoder is None:
                encoder, notes = sites.patiently(sites.encoder)
                say("\n".join(notes))
            run = StudyRun(study, sites, folder, encoder, saved)
            return run.config, run.complete(stack)
        except (InputError, DivergedError) as error:  # Starting again would not cure these.
            link.ask(
                dict.fromkeys(sites.names, Content("stop", {"reason": str(error)})), patience=0
            )
            raise


class StudyRun:
    """The rounds of a study, from round 1 or from the checkpoint that was `saved`.

    The checkpoint is saved after each step, before any site sees the new model. No step is ever
    undone by a crash, so a site needs only its last two memories, and no noise is drawn twice.
    """

    def __init__(
        self, study: Study, sites: Sites, folder: RunFolder, encoder: Encoder, saved: Any
    ) -> None:
        self._sites, self._encoder = sites, encoder
        model = study.config.model or suitable_model(encoder.inputs)
        self.config = replace(study.config, model=model, clients=sites.count, partition="natural")
        self._folder = replace(folder, **stored_fields(self.config, encoder))
        is_classifier = isinstance(encoder.target, Categories)
        loss = loss_for(encoder.outputs if is_classifier else None)
        options, algorithm = replace(sites.options, loss=loss), algorithm_of(self.config)
        original = starting_model(self.config, encoder)
        self._options, self._model = options, RunModel(original, algorithm, options, frozenset())
        personal = personalise(algorithm, self._model.template.model, options.personal or ())
        self._model.probe(_blank_batch(encoder), CPU)
        replica = Replica(self._model.template, CPU)
        weights = replica.weights.y, cloned(replica.buffers())
        server = Server.start(personal.algorithm, personal.layout, *weights)

        alone = Transport.for_simulation(False, CPU)
        schedule = make_schedule(algorithm, sites, options)
        aggregation = Aggregation(
            options, server, personal.names, sites.count, schedule.size, alone
        )
        lora = Averaging(original, algorithm, options, CPU)
        self._runner = RoundRunner(sites, options, schedule, sites, alone, aggregation, 0, lora)
        sites.gathers = aggregation.uplink.gathers

        privacy = options.client_privacy
        self._state = RunState(server, clip=privacy.clip if privacy else None)
        self._history: list[Record] = []
        identity = {**settings_of("algorithm", algorithm), **options.identity()}
        identity |= {"clients": sites.count, "the model's structure": structure_of(original)}
        identity |= {"at real sites": True, "the data": study.about.id, "the study": study.identity}
        self._fields: dict[str, Any] = {"identity": identity, "run": secrets.token_hex(16)}
        self._fields |= {"record": None, "delivered": [], "scores": None}
        if saved:
            self._state, self._fields = unpack(saved[0], saved[1]["state"], server), saved[1]
            done, sites.spent = max(0, self._state.round - 1), saved[1]["spent"]
            self._history = first_rounds(checkpoint_of(folder.path).parent, done) if done else []
        if privacy:
            aggregation.start(self._fields.get("noise_multiplier"), self._state.round)
        self._stopping = Stopping(options, self._history)
        sites.run = {
            "run": self._fields["run"],
            "encoder": encoder_text(encoder),
            "model": model_identity(self._model.template.model),
        }
        self._describe()
        if not saved:
            if study.declared_encoder is None:
                replace_text(folder.path / SCHEMA, schema_text(encoder, {}))
            self._save()

    def _describe(self) -> None:
        multipliers = [multiplier for _, multiplier in self._sites.spent.values()]
        multiplier = max(multipliers, default=self._runner.aggregation.multiplier)
        header = {"identity": self._fields["identity"], "noise_multiplier": multiplier}
        if self._options.privacy is not None and self._options.privacy.repeatable:
            header |= {"privacy": NOT_PRIVATE, "not_private": SEEDED_NOISE}
        self._fields["noise_multiplier"] = multiplier
        self._folder.describe(header)

    def _save(self) -> None:
        tensors, state = pack(self._state)
        fields = self._fields | {"state": state, "spent": self._sites.spent}
        self._folder.write_checkpoint(tensors, fields)

    def complete(self, stack: ExitStack) -> Result:
        """Trains until the run ends, completes its folder, and gives the sites the final model."""
        sites, fields = self._sites, self._fields
        if fields["scores"] is None:
            self._train(stack)
        else:  # The run is complete, but some sites may be waiting for its model.
            self._history.append(fields["record"])
            self._stopping.track(fields["record"])
        number, weights = self._chosen()
        self._write_results(weights, fields["scores"], None)
        left = [name for name in sites.names if name not in fields["delivered"]]
        for name in sites.finish(left, weights, number, self._state.memories):
            fields["delivered"].append(name)
            self._save()
        if left := [name for name in left if name not in fields["delivered"]]:
            logger.warning(
                "The run is complete, but %s did not come back for the final model. To deliver it, "
                "repeat this command while that site repeats its own.",
                ", ".join(left),
            )
        model, multiplier = self._model.at(weights), fields["noise_multiplier"]
        return Result(
            model, self._history, number, fields["engine"], [], multiplier, sites.count, None
        )

    def _train(self, stack: ExitStack) -> None:
        sites, fields = self._sites, self._fields
        sites.begin()
        self._folder.write_history(self._history)
        if fields["record"] is not None:
            self._conclude(fields["record"])
        show = round_progress(stack, self._options.rounds, self._state.round)
        try:
            while self._stopping.is_unfinished(self._state):
                began = time.perf_counter()
                self._state, record = sites.patiently(self._step)
                fields["record"] = record = record | {"seconds": time.perf_counter() - began}
                self._save()
                self._conclude(record)
                show(record)
            failure = divergence(self._state, self._history)
        except SiteDiverged as error:
            failure = str(error)
        number, weights = self._chosen()
        if failure is not None:
            self._write_results(weights, [], failure)
            raise DivergedError(failure)
        fields["engine"] = " and ".join(sorted({each["engine"] for each in sites.started.values()}))
        fields["sizes"] = [each["examples"] for each in sites.started.values()]
        fields["scores"] = scores = self._scores(weights, number)
        splits = {split for own in scores for split in own}
        if few := [name for name, own in zip(sites.names, scores, strict=True) if splits - {*own}]:
            logger.warning(
                "The scores leave out %s, whose held-out rows are too few to report on.",
                ", ".join(few),
            )
        self._save()

    def _step(self) -> tuple[RunState, Record]:
        sites, privacy = self._sites, self._options.privacy
        state, record = self._runner.run(self._state)
        record |= {name: sites.traffic.pop(name, 0) for name in ("bytes_up", "bytes_down")}
        if self._options.client_privacy:
            record["epsilon"] = self._runner.aggregation.epsilon(state.round)
        elif privacy is not None:
            record["epsilon"] = max((epsilon for epsilon, _ in sites.spent.values()), default=0.0)
            del record["gradient_evaluations"]  # The sites do not send it.
        if privacy is not None and privacy.repeatable:
            record["privacy"] = NOT_PRIVATE
        return state, record

    def _conclude(self, record: Record) -> None:
        """Adds the sites' scores to the latest round's `record`, and adds that to the history."""
        state, options = self._state, self._options
        if state.round % options.eval_every == 0 or state.round == options.rounds:
            record |= _pooled(self._scores(state.weights, state.round))
        if self._stopping.track(record):
            self._state = replace(state, best=state.weights)
        self._history.append(record)
        self._folder.append(record)

    def _scores(self, weights: Weights, number: int) -> SiteScores:
        sites = self._sites
        return sites.patiently(partial(sites.scores, weights, number, self._state.memories))

    def _chosen(self) -> tuple[int, Weights]:
        """Returns the round and the weights of the run's result."""
        state = self._state
        if state.best is None or self._stopping.is_latest_best(state, self._history):
            return state.round, state.weights
        return self._stopping.best_round, state.best

    def _write_results(self, weights: Weights, scores: SiteScores, failure: str | None) -> None:
        self._describe()
        self._folder.write_model(self._model.at(weights))
        outcome = Outcome(rounds=self._options.rounds, diverged=bool(failure), message=failure)
        if isinstance(target := self._encoder.target, Categories):
            outcome.class_names = list(class_names(target))
        if any(scores) and self._options.privacy is None:
            outcome.client_measure = "own test examples"
            for name, size, own in zip(
                self._sites.names, self._fields["sizes"], scores, strict=True
            ):
                found = own.get("client") or own.get("test", {})
                finite: Record = {
                    n: v for n, v in found.items() if n != "rows" and math.isfinite(v)
                }
                outcome.clients.append(ClientOutcome(name=name, examples=size, **finite))
        write_outcome(self._folder.path, outcome)


def _pooled(scores: SiteScores) -> Record:
    """Returns the history's entries for the sites' scores, as if their rows had been pooled."""
    record: Record = summarised([site["client"] for site in scores if "client" in site])
    for split in ("validation", "test"):
        parts = [site[split] for site in scores if split in site]
        rows = sum(part["rows"] for part in parts)
        for name in ("loss", "accuracy"):
            if parts and name in parts[0]:
                record[f"{split}_{name}"] = sum(part[name] * part["rows"] for part in parts) / rows
    return record


def _blank_batch(encoder: Encoder) -> Batch:
    """Returns two examples of zeros, on which the server can see what the model's forward does."""
    inputs, dtype = encoder.inputs, torch.float32
    if isinstance(inputs, Characters) or (isinstance(inputs, Arrays) and not inputs.mean):
        dtype = torch.int8 if isinstance(inputs, Characters) else torch.uint8
    targets = encoder.target.targets(torch.zeros(2).numpy())
    return Batch.of(torch.zeros(2, *inputs.shape, dtype=dtype), targets)
