"""Train a small character transformer on a text file, with one sync every 96 steps.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --max-restarts 3 \\
        examples/char_transformer.py input.txt --checkpoints runs/text

Kill a rank while it runs: torchrun restarts them all, and they carry on from the last checkpoint.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fewsync

CONTEXT, BATCH = 64, 8


class CharTransformer(nn.Module):
    def __init__(self, symbols: int, width: int = 96, layers: int = 2) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(symbols, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        self.register_buffer("mask", mask, persistent=False)
        for embedding in (self.characters, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, characters: Tensor) -> Tensor:
        hidden = self.characters(characters) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def read_text(path: Path) -> tuple[Tensor, int]:
    """The file's bytes as numbers from 0, and how many different ones there are."""
    symbols, text = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)
    return text, len(symbols)


def draw_batch(text: Tensor, step: int, rank: int) -> Tensor:
    """It depends on the step and the rank alone, so a restarted run sees the same batches."""
    random = torch.Generator().manual_seed(step * 4096 + rank)
    windows = text.unfold(0, CONTEXT + 1, 1)
    return windows[torch.randint(len(windows), (BATCH,), generator=random)]


def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def validation_loss(model: nn.Module, text: Tensor, at_most: int = 256) -> float:
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    return loss_on(model, windows[:: max(1, len(windows) // at_most)][:at_most]).item()


def warm_up_and_decay(
    optimizer: torch.optim.Optimizer, steps: int
) -> torch.optim.lr_scheduler.LambdaLR:
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (steps / 20), 1, 2 * (steps - step) / steps)
    )


def save(folder: Path, step: int, parts: list) -> None:
    """Each rank saves its own state. The last one goes only once every rank has the next."""
    rank = dist.get_rank()
    partial, path = folder / f"rank{rank}.partial", folder / f"rank{rank}-{step}.pt"
    torch.save([part.state_dict() for part in parts], partial)
    partial.replace(path)
    dist.barrier()
    for older in set(folder.glob(f"rank{rank}-*.pt")) - {path}:
        older.unlink()


def resume(folder: Path, parts: list) -> int:
    """Load the newest checkpoint that every rank has, and return its step."""
    rank = dist.get_rank()
    steps = (int(path.stem.split("-")[1]) for path in folder.glob(f"rank{rank}-*.pt"))
    newest = torch.tensor(max(steps, default=0))
    dist.all_reduce(newest, dist.ReduceOp.MIN)
    if step := int(newest):
        for part, state in zip(parts, torch.load(folder / f"rank{rank}-{step}.pt"), strict=True):
            part.load_state_dict(state)
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1152)
    parser.add_argument("--sync-every", type=int, default=96)
    parser.add_argument("--save-every", type=int, default=200)
    arguments = parser.parse_args()
    arguments.checkpoints.mkdir(parents=True, exist_ok=True)

    text, symbols = read_text(arguments.text)
    training, validation = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(0)
    model = CharTransformer(symbols)
    algorithm = fewsync.LocalAdam(lr=6e-3, beta2=0.99, bias_correction=True, clip_norm=1.0)
    # Under torchrun, this also sets up the process group.
    optimizer = fewsync.LocalOptimizer(model, algorithm, sync_every=arguments.sync_every)
    scheduler = warm_up_and_decay(optimizer, arguments.steps)
    rank, parts = dist.get_rank(), [model, optimizer, scheduler]

    first = resume(arguments.checkpoints, parts)
    if rank == 0:
        print(f"starting from step {first}", flush=True)
    for step in range(first + 1, arguments.steps + 1):
        optimizer.zero_grad()
        loss_on(model, draw_batch(training, step, rank)).backward()
        optimizer.step()
        scheduler.step()
        if step % arguments.save_every == 0:
            save(arguments.checkpoints, step, parts)
            if rank == 0:
                with optimizer.shared_model():
                    print(f"step {step}: loss {validation_loss(model, validation):.4f}", flush=True)
    optimizer.finish()

    if rank == 0:
        torch.save(model.state_dict(), arguments.checkpoints / "model.pt")
        print(f"final loss {validation_loss(model, validation):.4f}; {optimizer.stats}")


if __name__ == "__main__":
    main()
