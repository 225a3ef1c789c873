"""A folder that becomes a checkpoint only when it is whole, and can resume until then.

Shards grow in a work folder inside it, beside a journal of finished jobs. They move up at the
end, and `config.json`, which is what makes a folder a checkpoint, arrives last.
"""

import errno
import json
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from weight_tools.checkpoint import reads
from weight_tools.checkpoint.files import CONFIG, INDEX, read_json
from weight_tools.checkpoint.shards import Shard
from weight_tools.checkpoint.tensors import StoredFile
from weight_tools.durable import read_whole_lines, sync, write_whole
from weight_tools.progress import Progress

WORK_FOLDER = "mxfp4-unfinished"
_SECONDS_BETWEEN_RECORDS = 2.0


class Destination:
    def __init__(self, folder: Path, source: Collection[StoredFile] = ()) -> None:
        self._source = source
        self.folder, self.work = folder, folder / WORK_FOLDER
        self._journal, self._reads = self.work / "journal", self.work / "reads"

    @contextmanager
    def claim(self, request: Mapping[str, Any] | None) -> Iterator[None]:
        """Hold the folder. Earlier work is kept if its `request` was the same and not None."""
        is_new = not self.folder.exists()
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.work / "lock", timeout=0).acquire()
        except Timeout:
            raise OSError(f"another process is writing {self.folder}: wait for it to end") from None
        except OSError as error:
            raise OSError(
                f"cannot write to {self.folder} ({error.strerror}): choose a writable destination"
            ) from error
        with lock:
            if (self.folder / CONFIG).exists():  # only now can no one else be finishing it
                self.tidy()
                raise ValueError(f"{self.folder} already holds a checkpoint: name a new folder")
            try:
                self._compare(request)
                with (
                    self._discarding_on_bad_input(is_new),
                    reads.recording(self._source, self._reads),
                ):
                    yield
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                raise OSError(
                    f"the disk has no room for {self.folder} ({error.strerror}): "
                    "free some space, then run the same command to resume"
                ) from error
            self.tidy()

    def tidy(self) -> None:
        if self.work.exists():
            shutil.rmtree(self.work)

    def write_shards(self, shards: Sequence[Shard], progress: Progress) -> dict[str, float]:
        """Run the jobs that earlier attempts did not finish. Returns the layers' errors."""
        finished = self._read_journal()
        total, done = sum(job.nbytes for shard in shards for job in shard.jobs), 0
        for shard in shards:
            path = self._partial(shard.name)
            if (self.folder / shard.name).exists():  # stopped while publishing
                (self.folder / shard.name).replace(path)
            if not path.exists() or not any(job.name in finished for job in shard.jobs):
                shard.start(path)
                for job in shard.jobs:
                    finished.pop(job.name, None)
            unrecorded, due = {}, time.monotonic() + _SECONDS_BETWEEN_RECORDS
            for job in shard.jobs:
                if job.name not in finished:
                    unrecorded[job.name] = finished[job.name] = shard.write(path, job)
                if unrecorded and (time.monotonic() > due or job is shard.jobs[-1]):
                    sync(path)
                    with self._journal.open("a") as journal:
                        journal.write(json.dumps(unrecorded) + "\n")
                    unrecorded, due = {}, time.monotonic() + _SECONDS_BETWEEN_RECORDS
                done += job.nbytes
                progress("Writing", done, total)
        return {layer: e for errors in finished.values() for layer, e in errors.items()}

    def publish(self, shards: Sequence[Shard], config: Mapping[str, Any]) -> None:
        for shard in shards:
            self._partial(shard.name).replace(self.folder / shard.name)
        if len(shards) > 1:
            jobs = [(job, shard.name) for shard in shards for job in shard.jobs]
            index = {
                "metadata": {"total_size": sum(job.nbytes for job, _ in jobs)},
                "weight_map": {key: name for job, name in jobs for key in job.outputs},
            }
            self.write_json(self.folder / INDEX, index)
        self.write_json(self.folder / CONFIG, config)

    def write_json(self, path: Path, content: Mapping[str, Any]) -> None:
        write_whole(path, json.dumps(content, indent=2).encode() + b"\n", self._partial(path.name))

    def _partial(self, name: str) -> Path:
        return self.work / f"{name}.part"

    def _compare(self, request: Mapping[str, Any] | None) -> None:
        record = self.work / "request"
        if request is None or not record.exists():
            self._journal.unlink(missing_ok=True)
            self._reads.unlink(missing_ok=True)
            self.write_json(record, request or {})
            return
        earlier, current = read_json(record), json.loads(json.dumps(request))
        if changed := [key for key in current if earlier.get(key) != current[key]]:
            raise self._different(changed)
        if not reads.are_unchanged(self._source, self._reads):
            raise self._different(["source"])

    def _different(self, changed: list[str]) -> ValueError:
        return ValueError(
            f"{self.folder} holds an unfinished conversion with a different "
            f"{' and '.join(changed)}: resume it with the same source and options, "
            "or delete the folder to start over"
        )

    @contextmanager
    def _discarding_on_bad_input(self, is_new: bool) -> Iterator[None]:
        """The cure for bad input changes the source or the options, so the work cannot resume."""
        try:
            yield
        except ValueError:
            self.tidy()
            if is_new and not any(self.folder.iterdir()):
                self.folder.rmdir()
            raise

    def _read_journal(self) -> dict[str, Mapping[str, float]]:
        lines = read_whole_lines(self._journal)
        return {key: errors for line in lines for key, errors in json.loads(line).items()}
