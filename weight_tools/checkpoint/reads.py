"""A record of which bytes of a source went into unfinished work.

A file's modification time can be set back, and its change time moves with its permissions too. So
where the latter has moved, a resumed job reads again what was read before, and compares.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_hexdigest

from weight_tools.checkpoint.tensors import StoredFile
from weight_tools.durable import read_whole_lines


def are_unchanged(files: Collection[StoredFile], log: Path) -> bool:
    by_name = {file.path.name: (file, _state(file)) for file in files}
    for line in dict.fromkeys(read_whole_lines(log)):
        name, state, offset, length, digest = json.loads(line)
        if name not in by_name:
            return False
        file, current = by_name[name]
        if state != current:
            with file.path.open("rb") as stream:
                stream.seek(offset)
                if xxh3_64_hexdigest(stream.read(length)) != digest:
                    return False
    return True


@contextmanager
def recording(files: Collection[StoredFile], log: Path) -> Iterator[None]:
    with log.open("ab", buffering=0) as stream:
        for file in files:
            file.on_read = partial(_record, stream, file.path.name, _state(file))
        try:
            yield
        finally:
            for file in files:
                file.on_read = None


def _state(file: StoredFile) -> list[int]:
    stat = file.path.stat()
    return [stat.st_ino, stat.st_size, stat.st_ctime_ns]


def _record(log: BinaryIO, name: str, state: list[int], offset: int, content: memoryview) -> None:
    entry = name, state, offset, len(content), xxh3_64_hexdigest(content)
    log.write(json.dumps(entry).encode() + b"\n")
