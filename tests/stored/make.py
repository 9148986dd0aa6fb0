"""Makes stored folders, with the release on the path: ``python make.py FOLDER NAME...``.

Each run stops at round 2. Beside it goes what that release made of it at round 4, and its answers
for new examples. The only edit is that the paths in a TOML file are made relative.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import fewsync

DATA = Path(__file__).resolve().parent / "data"
TABLE = f"--data {DATA}/table.csv --target y --client-column site"
PRIVATE = f"{TABLE} --set privacy_epsilon=2"
COMMANDS = {
    "table": f"run {TABLE} --algorithm scaffold --set validation_share=0.2",
    "sites": f"run --data {DATA}/sites --target y --algorithm fedadam --set max_clients=2",
    "leaf": f"run --data {DATA}/leaf --clients-per-round 2",
    "pictures": f"run --data {DATA}/pictures --clients 2",
    "digits": "run --algorithm fedavg --clients 3",
    "misread": f"run --data {DATA}/misread.csv --target y --clients 2",
    "personal": f"run {TABLE} --set personal=*.bias",
    "started": f"run --data {DATA}/sites --target y --set start_from=table",
    "private": f"run {PRIVATE}",
    "repeatable": f"run {TABLE} --set schema={DATA}/schema.toml --set privacy_noise_multiplier=1 "
    "--set privacy_repeatable=true",
    "comparison": f"compare {TABLE} --algorithms fedavg --seeds 1 --trials 2 --jobs 1",
    "private-comparison": f"compare {PRIVATE} --algorithms fedavg --seeds 1 --trials 0 --jobs 1",
}
NEW_EXAMPLES = {
    "table": "new.csv",
    "sites": "new.csv",
    "private": "new.csv",
    "repeatable": "new.csv",
    "pictures": "pictures/a",
}


def job():
    """A model and clients that hold no random number, so that they are the same anywhere."""
    inputs = (torch.arange(96.0).view(3, 8, 4) * 7 % 11) / 8
    clients = [(x, torch.arange(8) % 2) for x in inputs]
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    for parameter in model[1].parameters():
        parameter.data = torch.arange(1.0 * parameter.numel()).view_as(parameter) / 8
    return model, [clients[0], list(zip(*clients[1], strict=True))], clients[2]


def simulate(folder, rounds):
    model, clients, test = job()
    options = {"batch_size": 4, "test": test, "engine": "loop", "checkpoint": folder}
    fewsync.simulate(model, clients, fewsync.SCAFFOLD(), rounds=rounds, resume=True, **options)


def compare(folder, rounds, **changes):
    model, clients, test = job()
    options = {"test": test, "seeds": 1, "trials": 0, "jobs": 1, "engine": "loop"} | changes
    fewsync.compare(model, clients, ["fedavg"], rounds=rounds, out=folder, **options)


PROGRAMS = {"python": simulate, "python-comparison": compare}


def model_in(folder):
    if Path(folder).name == "personal":  # In 0.1, its model.safetensors had untrained tensors.
        return Path(folder, "checkpoint.safetensors")
    return next(iter(Path(folder).glob("runs/*/seed-0")), Path(folder)) / "model.safetensors"


def command(line):
    return subprocess.run([sys.executable, "-m", "fewsync", *line.split()]).returncode == 0


def make(name):
    later = Path(tempfile.mkdtemp(), name)
    if name in PROGRAMS:
        PROGRAMS[name](name, 2)
        PROGRAMS[name](shutil.copytree(name, later), 4)
    else:
        assert command(f"{COMMANDS[name]} --model linear --rounds 2 --set engine=loop --out {name}")
        if "private" not in name and name != "misread":
            verb = COMMANDS[name].split()[0]
            assert command(f"{verb} --resume {shutil.copytree(name, later)} --rounds 4")
    if later.exists():
        shutil.copy(model_in(later), f"{name}-round-4.safetensors")
    if name in NEW_EXAMPLES and Path(name, "encoder.json").exists():
        examples = os.path.relpath(DATA / NEW_EXAMPLES[name])
        assert command(f"predict {name} {examples} --probabilities --out {name}.csv")
    shutil.rmtree(Path(name, "report"), ignore_errors=True)
    for lock in Path(name).rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    for name in sys.argv[2:]:
        make(name)
    for file in Path.cwd().rglob("*.toml"):
        text = file.read_text()
        for path in re.findall(r'"(/[^"]*)"', text):
            text = text.replace(f'"{path}"', f'"{os.path.relpath(path, file.parent)}"')
        file.write_text(text)
