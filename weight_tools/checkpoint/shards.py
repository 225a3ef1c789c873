"""Writes safetensors shards whose contents are known by shape before they are computed.

The library needs a whole shard in memory. Here every tensor's place is planned first, so each is
written as soon as it exists and an interrupted file can be completed later.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from weight_tools.checkpoint.files import SINGLE_FILE
from weight_tools.checkpoint.tensors import DTYPES, Spec, raw_bytes

MAX_SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# A job's tensors, and the rounding error of each layer among them for which it is known.
Result = tuple[Mapping[str, Tensor], Mapping[str, float]]


@dataclass(frozen=True)
class Job:
    """Tensors that are computed together."""

    name: str
    outputs: Mapping[str, Spec]
    run: Callable[[], Result]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())


class Shard:
    def __init__(self, name: str, jobs: Sequence[Job]) -> None:
        self.name, self.jobs = name, jobs
        specs = [item for job in jobs for item in job.outputs.items()]
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._offsets, end = {}, 0
        # The widest elements go first, which aligns every tensor.
        for key, spec in sorted(specs, key=lambda item: -item[1].dtype.itemsize):
            self._offsets[key], end = end, end + spec.nbytes
            header[key] = {
                "dtype": _DTYPE_NAMES[spec.dtype],
                "shape": spec.shape,
                "data_offsets": (self._offsets[key], end),
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.nbytes = len(self._header) + end

    def start(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(self._header)
            file.truncate(self.nbytes)

    def write(self, path: Path, job: Job) -> Mapping[str, float]:
        """Run `job`, put its tensors into the started file, and return its errors."""
        tensors, errors = job.run()
        with path.open("r+b") as file:
            for key, spec in job.outputs.items():
                tensor = tensors[key]
                assert (tensor.dtype, tensor.shape) == (spec.dtype, spec.shape), key
                file.seek(len(self._header) + self._offsets[key])
                file.write(raw_bytes(tensor.detach().cpu().contiguous()))
        return errors


def plan_shards(jobs: Sequence[Job], max_bytes: int = MAX_SHARD_BYTES) -> list[Shard]:
    groups = list(_fill(jobs, max_bytes))
    if len(groups) == 1:
        return [Shard(SINGLE_FILE, groups[0])]
    return [
        Shard(f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]


def _fill(jobs: Sequence[Job], max_bytes: int) -> Iterator[list[Job]]:
    group: list[Job] = []
    size = 0
    for job in jobs:
        if group and size + job.nbytes > max_bytes:
            yield group
            group, size = [], 0
        group.append(job)
        size += job.nbytes
    yield group
