"""The site's pages that are not in docs/, and the links that differ from the repository's."""

import json
import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# Read, and not imported, so that the site needs none of the extras.
FEWSYNC = griffe.load("fewsync", search_paths=[ROOT / "src"], resolve_aliases=True)
PACKAGES = (
    *("algorithms", "rules", "robust", "data", "models", "flower", "huggingface"),
    *("reports", "geometry", "studies"),
)
# Code is matched first, so that what looks like a link within it is left alone.
LINK = re.compile(r"^```.*?^```|`[^`]*`|(?<=\]\()(?P<target>[^)#:]+)(?=[)#])", re.S | re.M)
NAME = re.compile(r"^```.*?^```|^#[^\n]*|\[[^]]*\]\([^)]*\)|`(?P<name>[^`]*)`", re.S | re.M)


def public_names():
    """The names on each page of the reference, as they follow `fewsync.`."""
    pages, top = {"fewsync": [], "algorithms": []}, set(FEWSYNC["_api"].exports) - set(PACKAGES)
    for name in sorted(top, key=str.lower):
        is_algorithm = FEWSYNC[name].canonical_path.startswith("fewsync.algorithms.")
        pages["algorithms" if is_algorithm else "fewsync"].append(name)
    for package in PACKAGES:
        pages.setdefault(package, []).extend(
            f"{package}.{name}"
            for name in sorted(FEWSYNC[package].exports, key=str.lower)
            if name not in top
            or FEWSYNC[name].canonical_path != FEWSYNC[package][name].canonical_path
        )
    return pages


REFERENCE = public_names()
PUBLIC = {name for names in REFERENCE.values() for name in names}


def reference_page(package):
    module = FEWSYNC if package == "fewsync" else FEWSYNC[package]
    parts = [f"# {module.path}", module.docstring.value]
    for name in REFERENCE[package]:
        parts.append(f"::: fewsync.{name}")
        if FEWSYNC[name].is_class:
            parts[-1] += f"\n    options:\n      members: {documented_members(FEWSYNC[name])}"
    return "\n\n".join(parts)


def documented_members(cls):
    """An override is described by its base, and a field by its class's docstring."""
    return [name for name, member in cls.members.items() if name[0] != "_" and member.docstring]


def as_markdown(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    if path.suffix != ".ipynb":
        return f"# {path.relative_to(ROOT).as_posix()}\n\n````{path.suffix[1:]}\n{text}````\n"
    forms = {"markdown": "{}", "code": "```python\n{}\n```"}
    cells = (forms[c["cell_type"]].format("".join(c["source"])) for c in json.loads(text)["cells"])
    return "\n\n".join([*cells, f'<a href="{path.name}" download>Download this notebook</a>'])


def address(path):
    """Where a file of the repository is in the site."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix().replace(".ipynb", ".md")
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def on_files(files, config):
    """Add the README, the reference, and a page for each other file that a page links to."""

    def add(uri, content):
        if existing := files.get_file_from_path(uri):
            files.remove(existing)
        files.append(File.generated(config, uri, content=content))

    def relink(match, page):
        if not match["target"]:
            return match[0]
        target = (page.parent / match["target"]).resolve()
        target = target / "README.md" if target.is_dir() else target
        if not target.is_file() or not target.is_relative_to(ROOT):
            return match[0]  # MkDocs reports it.
        if target not in pages and address(target).endswith(".md"):
            pages.append(target)
        return Path(os.path.relpath(address(target), Path(address(page)).parent)).as_posix()

    pages = [ROOT / "README.md", *sorted([*DOCS.glob("*.md"), *DOCS.glob("*.ipynb")])]
    for page in pages:  # It grows.
        add(address(page), LINK.sub(lambda m, page=page: relink(m, page), as_markdown(page)))
    for package in REFERENCE:
        add(f"reference/{package}.md", reference_page(package))

    manual = config.nav[-1]["Manual"]
    listed = [*manual, *(uri for entry in config.nav[:-1] for uri in entry.values())]
    manual += [address(p) for p in pages if p.parent == DOCS and address(p) not in listed]
    config.nav.append({"Reference": [f"reference/{package}.md" for package in REFERENCE]})
    return files


def on_page_markdown(markdown, **_):
    """Link `fewsync.simulate`, `FedAvg` and the like to the reference."""

    def link(match):
        name = (match["name"] or "").removesuffix("()")
        # A bare lower-case word is as likely to be an argument.
        is_bare = name.isidentifier() and name.islower()
        name = name.removeprefix("fewsync.")
        return f"[{match[0]}][fewsync.{name}]" if name in PUBLIC and not is_bare else match[0]

    return NAME.sub(link, markdown)


def on_post_build(config):
    """A page that is opened from disk may not start a worker from a file, but may from a string."""
    site = Path(config.site_dir)
    (worker,) = site.glob("assets/javascripts/workers/search.*.js")
    source = f"URL.createObjectURL(new Blob([{json.dumps(worker.read_text(encoding='utf-8'))}]))"
    script = f"Worker = class extends Worker {{ constructor() {{ super({source}) }} }}"
    (site / config.extra["polyfills"][0]).write_text(script, encoding="utf-8")
