"""One virtual environment a peer, installed on first use."""

import hashlib
import importlib.metadata
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    name: str
    pip_arguments: tuple[str, ...]
    # Importing the caller's torch, in place of installing one, makes the build the same for all.
    borrows_torch: bool

    def install(self, cache: Path) -> Path:
        """Return the environment's interpreter."""
        torch = importlib.metadata.distribution("torch")
        torch_site = str(torch.locate_file(""))
        identity = (self, sys.version, (torch_site, torch.version) if self.borrows_torch else None)
        folder = cache / f"{self.name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"
        python, finished = folder / "bin" / "python", folder / "finished"
        if finished.exists():
            return python

        print(f"Installing {self.name} into {folder}", flush=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        if self.borrows_torch:
            (site,) = folder.glob("lib/python*/site-packages")
            (site / "borrowed.pth").write_text(torch_site + "\n")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *self.pip_arguments], check=True)
        finished.touch()
        return python


def environment_for(library: str, device: str) -> Environment | None:
    """Return None for a library that runs in the caller's own environment."""
    match library:
        case "pfl":
            return Environment(library, ("pfl==0.6.0",), borrows_torch=True)
        case "blazefl":
            # It asks for Python 3.12 but runs unchanged on 3.11, so it shares the interpreter too.
            arguments = ("--ignore-requires-python", "blazefl[contrib]==2.0.3")
            return Environment(library, arguments, borrows_torch=True)
        case "fedjax":
            jax = "jax[cuda12]==0.10.2" if device == "cuda" else "jax==0.10.2"
            arguments = ("fedjax==0.0.17", jax, "dm-haiku==0.0.17", "optax==0.2.9")
            return Environment(library, arguments, borrows_torch=False)
    return None
