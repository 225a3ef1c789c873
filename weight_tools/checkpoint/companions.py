"""The files that go with a checkpoint's weights into a folder that may be published."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from weight_tools.checkpoint.files import MAX_JSON_BYTES, require_at_most
from weight_tools.checkpoint.tensors import refuse_lfs_pointer

_TEXT_FOR_PROGRAMS = (".json", ".jinja")


def require_publishable(paths: Iterable[Path], source: Path) -> None:
    """A cloned repository can hold a link to any file of whoever converts it."""
    from huggingface_hub.constants import HF_HUB_CACHE

    source = source.resolve()
    roots = [source, Path(HF_HUB_CACHE).resolve()]
    for folder in source.parents:  # a cache elsewhere: CACHE/models--NAME/snapshots/COMMIT
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            roots += [folder.parent / "blobs", folder.parent.parent / "blobs"]
    for path in paths:
        target = path.resolve()
        inside = [target.relative_to(root) for root in roots if target.is_relative_to(root)]
        # Hidden folders, such as .git, hold credentials.
        if all(any(part.startswith(".") for part in found.parts) for found in inside):
            raise ValueError(
                f"{path} is a link to {target}, which is not one of the model's own files: "
                "delete the link or, to publish that file, put a copy in its place"
            )
        refuse_lfs_pointer(path)


def copy_companions(paths: Iterable[Path], source: Path, dest: Path) -> None:
    for path in paths:
        copy = dest / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in _TEXT_FOR_PROGRAMS:
            copy.write_bytes(as_utf8(path))
        else:
            shutil.copyfile(path, copy)


def as_utf8(path: Path) -> bytes:
    """Without a byte order mark, which vLLM and transformers misread, some of it in silence."""
    require_at_most(path, MAX_JSON_BYTES)
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        raise ValueError(f"{path} is neither UTF-8 nor UTF-16: save it as UTF-8") from None
