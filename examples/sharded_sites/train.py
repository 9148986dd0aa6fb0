"""Train the character transformer at one site, which shards it over its ranks.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --max-restarts 3 \\
        -m examples.sharded_sites.train input.txt --site cork --lighthouse 10.0.0.1:29510

Start it at every site. If a rank dies, the other sites carry on, torchrun starts this site's ranks
again, and they take up the run's model and step.
"""

import argparse
import hashlib
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fewsync
from examples import char_transformer as lm

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--site", required=True)
parser.add_argument("--lighthouse", required=True)
parser.add_argument("--steps", type=int, default=1152)
parser.add_argument("--sync-every", type=int, default=24)
arguments = parser.parse_args()

text, symbols = lm.read_text(arguments.text)
training, validation = text.tensor_split([len(text) * 9 // 10])

fewsync.init_process_group()
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = lm.CharTransformer(symbols)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)

optimizer = fewsync.LocalOptimizer(
    model,
    fewsync.LocalAdam(clip_norm=1.0),
    inner=torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.99)),
    sync_every=arguments.sync_every,
    compression="int8",
    lighthouse=arguments.lighthouse,
    site=arguments.site,
)
scheduler = lm.warm_up_and_decay(optimizer, arguments.steps)
optimizer.add_scheduler(scheduler)

stream = zlib.crc32(arguments.site.encode()) + rank  # Every rank draws batches of its own.
while optimizer.steps < arguments.steps:
    optimizer.zero_grad()
    loss = lm.loss_on(model, lm.draw_batch(training, optimizer.steps, stream))
    loss.backward()
    optimizer.step()
    scheduler.step()
    if rank == 0 and optimizer.steps % arguments.sync_every == 0:
        step, sites = optimizer.steps, ", ".join(optimizer.stats.sites)
        print(f"step {step}: loss {loss.item():.3f}, with updates from {sites}", flush=True)
optimizer.finish()

# Every rank takes part in these, since each holds only a shard.
weights = torch.cat([p.detach().full_tensor().flatten() for p in model.parameters()])
final = lm.validation_loss(model, validation)
digest = hashlib.sha256(weights.numpy()).hexdigest()[:12]
print(
    f"rank {rank} ends with validation loss {final:.4f} and weights {digest}\n", end="", flush=True
)
