"""Digests of large files, which are read once and then recognized by what `stat` says of them."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from filelock import FileLock

from weight_tools.durable import write_whole

_PIECE, _READ = 256 << 20, 4 << 20
# File times are coarse: a file this fresh could be written again and keep them.
_SETTLING_NS = 2 * 10**9


def file_state(path: Path) -> list[int]:
    """Changes with every write. No program can set the last of these back."""
    stat = path.stat()
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def file_digest(path: Path, memory: Path) -> str:
    """A digest of every byte of `path`. The folder `memory` keeps it until the file changes."""
    state = file_state(path)
    note = memory / hashlib.sha256(json.dumps([str(path.resolve()), state]).encode()).hexdigest()
    if digest := _recall(note):
        return digest
    memory.mkdir(parents=True, exist_ok=True)
    with FileLock(memory / "lock"):
        if digest := _recall(note):
            return digest
        is_settled = time.time_ns() - state[-1] > _SETTLING_NS
        with ThreadPoolExecutor() as threads:
            pieces = threads.map(partial(_piece_digest, path), range(0, state[1], _PIECE))
            found = hashlib.sha256(b"".join(pieces)).digest()
        if is_settled and file_state(path) == state:
            write_whole(note, found, memory / "draft")
    return found.hex()


def _recall(note: Path) -> str | None:
    content = note.read_bytes() if note.exists() else b""
    return content.hex() if len(content) == hashlib.sha256().digest_size else None


def _piece_digest(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE // _READ):
            digest.update(file.read(_READ))
    return digest.digest()
