"""Tensors inside a safetensors file, read a piece at a time.

The library maps whole files, and every page it touches then counts as the process's memory. So
it only validates a file here, and plain reads fetch the bytes.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class LazyTensor(Spec):
    """A tensor that is computed when asked for."""

    read: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor)


class StoredFile:
    """A file as it was when its header was read. Offsets mean nothing in another version of it."""

    def __init__(self, path: Path, stat: os.stat_result | None = None) -> None:
        self.path, self._version = path, stat and _version(stat)
        self.on_read: Callable[[int, memoryview], None] | None = None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self.path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(buffer)
            if count != len(buffer) or _version(os.fstat(file.fileno())) != self._version:
                raise ValueError(f"{self.path} changed while it was in use: start again")
        if self.on_read:
            self.on_read(offset, buffer)


def _version(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@dataclass(frozen=True)
class StoredTensor(Spec):
    name: str
    file: StoredFile
    offset: int

    def narrow(self, start: int, stop: int) -> "StoredTensor":
        """Rows `start` to `stop` of the first dimension."""
        row = Spec(self.dtype, self.shape[1:])
        return replace(
            self, shape=(stop - start, *row.shape), offset=self.offset + start * row.nbytes
        )

    def select(self, index: int) -> "StoredTensor":
        return replace(self.narrow(index, index + 1), shape=self.shape[1:])

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.file.read_into(raw_bytes(tensor), self.offset)
        return tensor


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of the safetensors file at `path`."""
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing: download the checkpoint again")
    refuse_lfs_pointer(path)
    stored = StoredFile(path, path.stat())
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}): download it again") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return describe_tensors(header, stored, 8 + length)


def describe_tensors(
    header: Mapping[str, Mapping[str, Any]], file: StoredFile, data_start: int
) -> dict[str, StoredTensor]:
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(
                f"{name} in {file.path} has the dtype {entry['dtype']}, which is not supported"
            )
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = StoredTensor(
            DTYPES[entry["dtype"]], tuple(entry["shape"]), name, file, offset
        )
    return tensors


def refuse_lfs_pointer(path: Path) -> None:
    signature = b"version https://git-lfs"
    with path.open("rb") as file:
        if file.read(len(signature)) == signature:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file: run `git lfs pull` in its folder"
            )
