"""Tensors inside a safetensors file, read a piece at a time.

The library maps whole files, and every page it touches then counts as the process's memory. So
it only validates a file here, and plain reads fetch the bytes.
"""

import json
import math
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


@dataclass(frozen=True)
class StoredTensor(Spec):
    name: str
    path: Path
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
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(raw_bytes(tensor)) != self.nbytes:
                raise ValueError(f"{self.path} became shorter while {self.name} was being read")
        return tensor


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of the safetensors file at `path`."""
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing: download the checkpoint again")
    refuse_lfs_pointer(path)
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}): download it again") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return describe_tensors(header, path, 8 + length)


def describe_tensors(
    header: Mapping[str, Mapping[str, Any]], path: Path, data_start: int
) -> dict[str, StoredTensor]:
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(
                f"{name} in {path} has the dtype {entry['dtype']}, which is not supported"
            )
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = StoredTensor(
            DTYPES[entry["dtype"]], tuple(entry["shape"]), name, path, offset
        )
    return tensors


def refuse_lfs_pointer(path: Path) -> None:
    signature = b"version https://git-lfs"
    with path.open("rb") as file:
        if file.read(len(signature)) == signature:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file: run `git lfs pull` in its folder"
            )
