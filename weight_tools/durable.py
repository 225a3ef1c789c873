"""Writing files that a kill or a power cut leaves whole, or as they were."""

import os
from pathlib import Path


def write_whole(path: Path, content: bytes, draft: Path) -> None:
    """`draft` must be on the same file system as `path`, and is gone afterwards."""
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_whole_lines(path: Path) -> list[bytes]:
    """The lines of a file that grows by appending. A torn last one is cut off."""
    with path.open("a+b") as file:
        file.seek(0)
        whole = b"".join(file.read().rpartition(b"\n")[:2])
        file.truncate(len(whole))
    return whole.splitlines()


def sync(path: Path) -> None:
    """Wait until the file is on the disk, so that what is recorded next can count on it."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
