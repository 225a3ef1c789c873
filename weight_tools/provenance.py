"""Where a result came from, in terms that mean the same on any machine."""

import hashlib
import importlib.metadata
from pathlib import Path
from typing import NamedTuple


class Origin(NamedTuple):
    """A model's name on the Hugging Face Hub and its commit; neither, for any other folder."""

    name: str | None = None
    revision: str | None = None


def origin(folder: Path) -> Origin:
    """The Hub's cache holds a model in CACHE/models--OWNER--NAME/snapshots/COMMIT."""
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return Origin(repository.removeprefix("models--").replace("--", "/"), folder.name)
    return Origin()


def digest(windows: list[list[int]]) -> str:
    return hashlib.sha256(str(windows).encode()).hexdigest()


def version() -> str:
    return importlib.metadata.version("mxfp4-linear")
