"""The script with which the Makefile makes its environments."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from scripts import install

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The Makefile is for POSIX.")


def test_an_old_python_is_named_before_anything_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "OLDEST", (3, 99))
    with pytest.raises(SystemExit, match=r"needs Python 3\.99 .* make demo PYTHON="):
        install.prepare(tmp_path / "env", "demo")
    assert not (tmp_path / "env").exists()


@pytest.mark.slow
def test_a_broken_environment_is_made_anew_and_a_whole_one_is_kept(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(tmp_path / "uninstalled")
    python = install.prepare(tmp_path, "demo")
    subprocess.run([python, "-c", "import pip"], check=True)
    (tmp_path / "mine").touch()
    install.prepare(tmp_path, "demo")
    assert (tmp_path / "mine").exists()


def test_only_a_half_unpacked_package_is_forgotten(tmp_path):
    packages = tmp_path / "lib" / "python3" / "site-packages"
    for name in ("half", "whole"):
        (packages / f"{name}.dist-info").mkdir(parents=True)
    (packages / "whole.dist-info" / "INSTALLER").touch()
    install.forget_unfinished(tmp_path)
    assert [path.stem for path in packages.iterdir()] == ["whole"]


def test_the_script_and_the_package_agree_on_the_lowest_versions(monkeypatch):
    monkeypatch.chdir(ROOT)
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["requires-python"] == ">={}.{}".format(*install.OLDEST)
    assert all("==" in each for each in install.lowest([]))
