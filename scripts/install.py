"""Install this clone into an environment, which is made or mended first. The Makefile calls it.

It must start on an old Python too, to say that it needs a newer one.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = (3, 11)
UNPINNED = (3, 15)  # From this Python on, constraints.txt has no wheels.

DOWNLOADS = "About to download torch and the other dependencies into {folder}. This takes minutes."
CUDA_BUILD = """\
On Linux, PyPI's torch is the CUDA build: some 3 GB to download, and 6 GB on disk.
For the smaller CPU build, press Ctrl-C, set PIP_EXTRA_INDEX_URL to the CPU index that
PyTorch's installation page gives, and run make {goal} again.
"""


def succeeds(*command):
    try:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.run(command, **quiet).returncode == 0
    except OSError:
        return False


def is_at_least(python, version):
    return succeeds(python, "-c", f"import sys; sys.exit(sys.version_info < {version})")


def prepare(folder, goal):
    """Leave a Python with pip in `folder`. One that is there, and will do, keeps its packages."""
    python = folder / "bin" / "python"
    if is_at_least(python, OLDEST) and (
        succeeds(python, "-m", "pip", "--version") or succeeds(python, "-m", "ensurepip")
    ):
        return python
    advice = f"name another Python, as in: make {goal} PYTHON=python3.13"
    if sys.version_info < OLDEST:
        needed, found = ("{}.{}".format(*version) for version in (OLDEST, sys.version_info))
        sys.exit(f"fewsync needs Python {needed} or later, and this is {found}. Please {advice}")
    if not succeeds(sys.executable, "-c", "import venv, ensurepip"):
        sys.exit(f"{sys.executable} cannot make environments. Install python3-venv, or {advice}")
    if folder.exists():
        print(f"{folder} holds no Python that will do, so it is made anew.", flush=True)
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    return python


def forget_unfinished(folder):
    """pip takes a half-unpacked package for a whole one. It signs each only once it is whole."""
    for record in folder.glob("lib/*/site-packages/*.dist-info"):
        if not (record / "INSTALLER").exists():
            shutil.rmtree(record)


def lowest(extras):
    import tomllib

    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *(project["optional-dependencies"][name] for name in extras)]
    return [each.replace(">=", "==") for group in groups for each in group]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--versions", choices=["pinned", "lowest"], default="pinned")
    parser.add_argument("--goal", default="demo", help="what make was asked for")
    arguments = parser.parse_args()
    folder, extras = arguments.folder, arguments.extras

    forget_unfinished(folder)
    python = prepare(folder, arguments.goal)
    options = ["--no-compile", "--editable", f".[{','.join(extras)}]" if extras else "."]
    if arguments.versions == "lowest":
        options += lowest(extras)
    elif not is_at_least(python, UNPINNED):
        options += ["--constraint", "constraints.txt"]

    if any(folder.glob("lib/*/site-packages/torch-*.dist-info")):
        print(f"Bringing the packages in {folder} up to date.", flush=True)
    else:
        print(DOWNLOADS.format(folder=folder), flush=True)
        if sys.platform == "linux":
            print(CUDA_BUILD.format(goal=arguments.goal), flush=True)
    quiet = "--quiet", "--disable-pip-version-check"  # Errors are still shown.
    if subprocess.run([python, "-m", "pip", "install", *quiet, *options]).returncode:
        sys.exit(f"The install did not finish. To carry on, run make {arguments.goal} again.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
