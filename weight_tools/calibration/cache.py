"""Fitted transforms in the user's cache folder, so that a model is fitted once on a machine.

An entry is a SHA-256 of the rest, then a safetensors file in which each tensor is named by the
JSON list of the layers that share it.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors.torch import load, save
from torch import Tensor

from weight_tools.calibration.digests import file_digest, file_state
from weight_tools.calibration.transforms import VERSION
from weight_tools.durable import write_whole

_FOLDER = "transforms-v1"  # the number is the entries' format
_CHECKSUM_BYTES = 32


def cached_transforms(
    files: Collection[Path],
    recipe: Mapping[str, Any],
    fit: Callable[[], dict[str, Tensor]],
    notify: Callable[[str], None],
) -> dict[str, Tensor]:
    """What `fit` returns, or once returned for the same bytes in `files` and the same `recipe`.

    `files` hold the weights, and `recipe` is all else that decides the result, as JSON can hold
    it. Of processes that ask together, one fits. `notify` hears why the cache was of no use.
    """
    paths = sorted(set(files))
    states = [file_state(path) for path in paths]
    with ExitStack() as stack:
        try:
            entry = _entry(paths, recipe)
            if (found := _read(entry)) is not None:
                return found
            stack.enter_context(_lock(entry, notify))
            if (found := _read(entry)) is not None:
                return found
        except (OSError, RuntimeError) as error:  # the latter when there is no home
            notify(_no_cache(error))
        else:
            if entry.exists():
                notify(f"{entry} is damaged, so the transforms are fitted again")
            transforms = fit()
            if [file_state(path) for path in paths] != states:
                raise ValueError(f"{paths[0].parent} changed while it was being read: try again")
            try:
                _write(entry, transforms)
            except OSError as error:
                notify(_no_cache(error))
            return transforms
    return fit()


def _entry(paths: list[Path], recipe: Mapping[str, Any]) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "mxfp4_linear" / _FOLDER
    digests = [file_digest(path, folder / "digests") for path in paths]
    key = json.dumps([VERSION, digests, recipe], sort_keys=True)
    return folder / hashlib.sha256(key.encode()).hexdigest()


def _lock(entry: Path, notify: Callable[[str], None]) -> Any:
    """The system frees it when its holder dies."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=60)
    except Timeout:
        notify(f"waiting for another process to fit the transforms; it holds {lock.lock_file}")
        return lock.acquire()


def _read(entry: Path) -> dict[str, Tensor] | None:
    content = entry.read_bytes() if entry.exists() else b""
    checksum, tensors = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if hashlib.sha256(tensors).digest() != checksum:
        return None
    return {name: shared for key, shared in load(tensors).items() for name in json.loads(key)}


def _write(entry: Path, transforms: Mapping[str, Tensor]) -> None:
    sharers: dict[int, list[str]] = {}
    for name, matrices in transforms.items():
        sharers.setdefault(id(matrices), []).append(name)
    tensors = save({json.dumps(n): transforms[n[0]].contiguous() for n in sharers.values()})
    write_whole(entry, hashlib.sha256(tensors).digest() + tensors, entry.with_suffix(".part"))


def _no_cache(error: Exception) -> str:
    return f"transforms are fitted on every start: set a writable $XDG_CACHE_HOME ({error})"
