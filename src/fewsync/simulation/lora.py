"""Runs `lora=` in a simulation: what each rule refuses, its server's step, and what it sends."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor, nn

from fewsync.adapters.peft import LoRALayer, lora_layers, tied_parameters
from fewsync.algorithms.interface import Algorithm, Round, Upload, adds_to_loss, takes_uploads
from fewsync.algorithms.local_steps import with_state_reset
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout
from fewsync.core.state import State, prefixed
from fewsync.rounds.aggregate import Total, Update, is_finite
from fewsync.rounds.client import Client, StandInGradient
from fewsync.rounds.facts import facts_for
from fewsync.rounds.lora import RankLimited, best_factors, first_state, mean_product
from fewsync.rounds.personal import personalise
from fewsync.rounds.server import Server
from fewsync.runs.folder import Record
from fewsync.simulation.model import RunModel
from fewsync.simulation.options import Options
from fewsync.simulation.schedule import Participant
from fewsync.simulation.state import RunState


@dataclass
class Averaging:
    """A run without `lora=`, in which factors are averaged like any other weights.

    Each rule is a subclass, and overrides only what it changes.
    """

    model: nn.Module
    """The user's own model, which is only read."""
    algorithm: Algorithm
    options: Options
    """A rule may replace the algorithm and the options, and the run then uses its versions."""
    device: torch.device

    def __post_init__(self) -> None:
        self.frozen: frozenset[str] = frozenset()
        """The parameters that train in the user's model, but not in the run's copy."""

    def start(self, server: Server, model: RunModel, clients: int) -> Server:
        """Makes the checks that need the whole run, and returns the server for round 1."""
        return server

    def memories(
        self, state: RunState, cohort: Sequence[Participant], ids: Sequence[int]
    ) -> Mapping[int, State]:
        """Returns the state that the cohort starts from. `ids` maps clients' numbers to indices."""
        return state.memories

    def step(self, old: Server, mean: Update, uploads: list[Upload], round: Round) -> Server | None:
        """Returns the server after its step, or None if the result is not finite."""
        return old.step(mean, round, uploads)

    def count_bytes(
        self, record: Record, state: RunState, sent: list[int], heard: list[int], has_stepped: bool
    ) -> RunState:
        """Corrects the bytes in a round's `record`, and returns `state` with what must be noted.

        `sent` has the indices of the clients that were sent the model, and `heard` has those of the
        clients that uploaded.
        """
        return state


def lora_rule(
    model: nn.Module, algorithm: Algorithm, options: Options, device: torch.device
) -> Averaging:
    """Returns the run's rule, or raises `InputError` if the model or an option does not suit it."""
    rules = {"ffa": FFA, "fedsa": FedSA, "fedex": FedEx, "flex": Flex}
    rule = Averaging if options.lora is None else rules[options.lora.rule]
    return rule(model, algorithm, options, device)


class _Rule(Averaging):
    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.options.lora is not None
        self._lora, self._layers = self.options.lora, lora_layers(self.model)
        self._parameters = dict(self.model.named_parameters())

    def _refuse(self, why: str) -> NoReturn:
        raise InputError(f'The LoRA rule "{self._lora.rule}" {why}')

    def _check_trains(self, *factors: str) -> None:
        for name in factors:
            if not self._parameters[name].requires_grad:
                self._refuse(f"trains {name}, which is frozen.")


class FFA(_Rule):
    """Freezes A. The weight is then linear in B, so every algorithm and option works as usual."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.frozen = frozenset(layer.a for layer in self._layers)
        for layer in self._layers:
            self._check_trains(layer.b)
            if not self._parameters[layer.a].any():
                self._refuse(
                    f"freezes {layer.a}, which is zero, so that layer could never learn. peft "
                    "starts an embedding's A at zero. Leave the layer out of target_modules."
                )


class FedSA(_Rule):
    """Makes B personal, and leaves the rest to `personal=`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.options.patience is not None:
            self._refuse("cannot take patience, since the clients' B of past rounds are not kept.")
        patterns = {*(self.options.personal or ())}
        for layer in self._layers:
            self._check_trains(layer.a, layer.b)
            patterns.add("*lora_embedding_B.*" if "lora_embedding_B." in layer.b else "*lora_B.*")
        self.options = replace(self.options, personal=sorted(patterns))


class _Multiplying(_Rule, ABC):
    """The base of the rules that aim for the mean of the clients' products B·A."""

    def __post_init__(self) -> None:
        super().__post_init__()
        model, algorithm, options = self.model, self.algorithm, self.options
        personal = personalise(algorithm, model, options.personal or ())
        self._layout, self._personal = personal.layout, personal.names
        self._tied = tied_parameters(model)
        self.algorithm = algorithm = algorithm.with_layout(self._layout)
        self._name = type(algorithm).__name__
        others = 'The rules "ffa" and "fedsa" can.'
        reasons = {
            "privacy": "the server multiplies each client's factors, and no noise covers that",
            "aggregator": "it takes the mean of the clients' products, which is not robust",
            "compression": "the products of rounded factors are not those of the clients",
        }
        for option, reason in reasons.items():
            if getattr(options, "client_privacy" if option == "privacy" else option) is not None:
                self._refuse(f"cannot take {option}, since {reason}. {others}")
        if algorithm.asynchrony is not None:
            self._refuse(
                f"cannot take the asynchronous {self._name}, since all the clients of a round "
                f"must start from the same model. {others}"
            )
        self._zeros = torch.zeros(self._layout.size, dtype=self._layout.dtype, device=self.device)
        if takes_uploads(algorithm) or not _takes_the_mean(algorithm, self._layout, self._zeros):
            self._refuse(
                "needs a server that takes the plain mean of the clients' models, and "
                f"{self._name} with these settings does not. Use an algorithm such as fedavg, "
                'local-adam or fedprox with server_lr=1, or the rule "ffa" or "fedsa".'
            )
        for name in (name for layer in self._layers for name in (layer.a, layer.b)):
            self._check_trains(name)
            self._check_is_own(name)

    def step(self, old: Server, mean: Update, uploads: list[Upload], round: Round) -> Server | None:
        new = old.step(mean, round)
        return new and self._amended(old, new, uploads, round)

    @abstractmethod
    def _amended(
        self, old: Server, new: Server, uploads: list[Upload], round: Round
    ) -> Server | None:
        """Corrects the algorithm's step from `old` to `new`. Returns None if that is not finite."""

    def _check_is_own(self, name: str) -> None:
        if name in self._tied:
            self._refuse(
                f"changes {name} for one layer, but it is tied to another. Untie them, or leave "
                "that layer out of target_modules."
            )
        if name in self._personal:
            self._refuse(f"changes {name} on the server, so personal cannot name it.")

    def _factors(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns each layer's B and A, as matrices that are views of `x` with its leading axes."""
        views, first = self._layout.views(x), x.dim()
        return [
            (views[each.b].flatten(first), views[each.a].flatten(first)) for each in self._layers
        ]

    @staticmethod
    def _cohort(old: Server, uploads: Sequence[Upload], round: Round) -> tuple[Tensor, Tensor]:
        """Returns the clients' shares ``[n]`` and their models ``[n, D]``.

        The server takes the plain mean, so its step on one upload alone gives that client's model.
        """
        weights = old.x.new_tensor([upload.weight for upload in uploads])
        models = [
            old.unchecked_step(prefixed("upload", upload.tensors), round).x for upload in uploads
        ]
        return weights / weights.sum(), torch.stack(models)


class FedEx(_Multiplying):
    """Adds to W₀ the term that averaging the factors misses."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._bases = [self._checked_base(layer) for layer in self._layers]

    def _checked_base(self, layer: LoRALayer) -> str:
        base = self._parameters.get(layer.base or "")
        if layer.base is None or base is None or type(base.data) is not Tensor:
            self._refuse(f"adds to the weight of {layer.path}, which is quantised or parametrised.")
        if base.requires_grad:
            self._refuse(f"adds to {layer.base}, which must therefore be frozen.")
        if base.dtype not in (torch.float32, torch.float64):
            self._refuse(
                f"adds small corrections to {layer.base}, which {base.dtype} would round away. "
                "Load the base model in float32, since a half-precision one is not supported."
            )
        self._check_is_own(layer.base)
        return layer.base

    def start(self, server: Server, model: RunModel, clients: int) -> Server:
        self._run_model, self._clients = model, clients
        own = dict(model.template.model.named_parameters())
        bases = {name: own[name].detach().to(server.x.device, copy=True) for name in self._bases}
        return replace(server, buffers=server.buffers | bases, frozen=frozenset(bases))

    def _amended(
        self, old: Server, new: Server, uploads: list[Upload], round: Round
    ) -> Server | None:
        shares, models = self._cohort(old, uploads, round)
        bases, deviations = {}, self._factors(models - new.x)
        for layer, name, (b, a) in zip(self._layers, self._bases, deviations, strict=True):
            left, right = mean_product(shares, b, a)
            missed = right.T @ left.T if layer.is_transposed else left @ right
            base, scale = new.buffers[name], layer.scale(self._run_model.template.model)
            bases[name] = base.add(missed.view(base.shape).to(base), alpha=scale)
        return replace(new, buffers=new.buffers | bases) if is_finite(bases.values()) else None

    def count_bytes(
        self, record: Record, state: RunState, sent: list[int], heard: list[int], has_stepped: bool
    ) -> RunState:
        """Sends each client the corrections that it has missed, as factors or else as all of W₀.

        The deviations of n clients from their mean sum to zero, so a round's correction is a sum of
        only n − 1 products of the layer's rank.
        """
        owed = torch.zeros(self._clients, dtype=torch.long) if state.owed is None else state.owed
        owed = owed.to("cpu", copy=True)
        for layer, name in zip(self._layers, self._bases, strict=True):
            base = self._parameters[name]
            as_factors = owed[sent] * layer.rank * (layer.inputs + layer.outputs)
            record["bytes_down"] += int(as_factors.clamp(max=base.numel()).sum()) * base.itemsize
        owed[sent] = 0
        return replace(state, owed=owed + (record["participants"] - 1) * has_stepped)


class Flex(_Multiplying):
    """Replaces the factors by the truncated SVD of the mean product."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.algorithm = inner = with_state_reset(self.algorithm)
        if inner.init_server(self._zeros) or inner.init_memory(self._zeros):
            self._refuse(
                f"replaces the factors in every round, so the state that {self._name} carries "
                'between rounds would not fit them. Use another algorithm, or the rule "fedex".'
            )
        if any(layer.has_bias for layer in self._layers):
            self._refuse("cannot take lora_bias, which is no part of the product B·A.")
        if (ranks := self._lora.ranks) is None:
            return
        if max(ranks, default=0) > (most := max(layer.rank for layer in self._layers)):
            self._refuse(
                f"is given ranks up to {max(ranks)}, but the model's rank is {most}. Build the "
                f"model with r={max(ranks)}."
            )
        if adds_to_loss(inner):
            self._refuse(f"cannot take ranks with {self._name}, which adds a term to the loss.")
        components, ranks_of_b = self._zeros - 1, self._zeros.clone()
        parts = zip(self._layers, self._factors(components), self._factors(ranks_of_b), strict=True)
        for layer, (b, a), (rank, _) in parts:
            b.copy_(torch.arange(layer.rank))
            a.copy_(torch.arange(layer.rank)[:, None])
            rank.fill_(layer.rank)
        self.algorithm = RankLimited(
            lr=inner.lr,
            weight_decay=inner.weight_decay,
            inner=inner,
            components=components,
            ranks_of_b=ranks_of_b,
            rank_power=self._layers[0].rank_power,
        )

    def start(self, server: Server, model: RunModel, clients: int) -> Server:
        if (ranks := self._lora.ranks) is not None and len(ranks) != clients:
            self._refuse(f"is given {len(ranks)} ranks, but there are {clients} clients.")
        return server

    def memories(
        self, state: RunState, cohort: Sequence[Participant], ids: Sequence[int]
    ) -> Mapping[int, State]:
        if (ranks := self._lora.ranks) is None:
            return state.memories
        algorithm, x = state.server.algorithm, state.server.x
        return {
            number: state.memories.get(number) or first_state(algorithm, x, ranks[ids[number]])
            for number in (one.client for one in cohort)
        }

    def _amended(
        self, old: Server, new: Server, uploads: list[Upload], round: Round
    ) -> Server | None:
        shares, models = self._cohort(old, uploads, round)
        if isinstance(self.algorithm, RankLimited) and (ranks := self._lora.ranks):
            # A client's change is one of its own factors, which the model holds times sᵢ/s.
            own = old.x.new_tensor([[ranks[upload.client]] for upload in uploads])
            mask, scale = self.algorithm.mask_and_scale(own)
            models = (old.x + (models - old.x) * scale) * mask
        x = new.x.clone()
        layers = zip(self._factors(x), self._factors(models), self._factors(old.x), strict=True)
        for (b, a), stacks, (_, last_a) in layers:
            b[:], a[:] = best_factors(*mean_product(shares, *stacks), last_a)
        return replace(new, x=x) if is_finite([x]) else None

    def count_bytes(
        self, record: Record, state: RunState, sent: list[int], heard: list[int], has_stepped: bool
    ) -> RunState:
        """Takes off the zeros that pad each client's factors, which would never be sent."""
        if ranks := self._lora.ranks:
            for key, clients in (("bytes_down", sent), ("bytes_up", heard)):
                record[key] -= state.server.x.itemsize * sum(
                    max(0, layer.rank - ranks[client]) * (layer.inputs + layer.outputs)
                    for client in clients
                    for layer in self._layers
                )
        return state


def _takes_the_mean(algorithm: Algorithm, layout: Layout, like: Tensor) -> bool:
    """Returns whether the algorithm's server ends a round at the mean of the clients' models.

    It is tried on two dummy clients that differ in weight and in their number of steps, and that
    pull against each other. Three rounds are enough for momentum to show.
    """
    server = Server.start(algorithm, layout, torch.zeros_like(like), {})
    u, v = torch.randn(2, len(like), generator=torch.Generator().manual_seed(0)).to(like)
    one, other = StandInGradient(lambda _: u.clone()), StandInGradient(lambda _: v / 10 - 0.15 * u)
    for number in (1, 2, 3):
        round = Round(number, lr=0.1, clients=2, facts=facts_for(algorithm, like), layout=layout)
        total, mean, sent = Total(), torch.zeros_like(like), server.broadcast(round)
        for share, gradients in ((0.25, [one]), (0.75, [other, other])):
            memory = algorithm.init_memory(server.x)
            client = Client.start(algorithm, sent, torch.empty_like(like), memory, round)
            for gradient in gradients[: algorithm.step_limit(round)]:
                client.step(gradient)
            mean.add_(client.worker.y, alpha=share)
            total.add(client.finish({}), share)
        server = server.unchecked_step(total.mean(), round)
        if not torch.dist(server.x, mean) <= 1e-4 * torch.dist(sent.x, mean):
            return False
    return True
