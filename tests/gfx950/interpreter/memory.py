"""Device memory and LDS, with every access checked and counted.

An address list is a flat int64 array, and its data is uint8 [addresses, bytes].
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from .errors import Fault

# All ones is NaN as fp32, bf16 and E8M0, and a wild value as an address or an offset.
POISON = 0xFF


@dataclass
class Trace:
    """What each wave of some workgroups executed, as (instruction, allocation read, bytes read)."""

    waves: list
    workgroups: int


@dataclass
class Stats:
    waves: int = 0
    executed: Counter = field(default_factory=Counter)  # opcode -> count over all waves
    bytes_read: Counter = field(default_factory=Counter)  # allocation name -> bytes
    bytes_written: Counter = field(default_factory=Counter)
    traces: list = field(default_factory=list)  # a `Trace` for each way that workgroups took


def _windows(data, size):
    """Element i is the `size` bytes from byte i on, so that one index moves a whole access."""
    return np.ndarray(max(data.size - size + 1, 0), f"V{size}", data, strides=(1,))


def _gather(data, offsets, size):
    return _windows(data, size)[offsets].view(np.uint8).reshape(-1, size)


def _scatter(data, offsets, values):
    size = values.shape[1]
    _windows(data, size)[offsets] = np.ascontiguousarray(values).view(f"V{size}")[:, 0]


class Memory:
    """Device memory: numpy arrays at addresses 1 TiB apart.

    They are used in place, unless `dry`: writes then go to `copies`, by the allocation's name.
    """

    def __init__(self, dry=False):
        self._allocations, self.dry, self.copies = {}, dry, {}
        self.stats = Stats()
        self.last_read = None, 0  # the allocation and the bytes

    def add(self, name, array):
        """Register a contiguous array, writable or not, and return its address."""
        slot = len(self._allocations) + 1
        # Just under a 4 GiB boundary, so that a dropped carry in an address is a fault.
        base = (slot << 40) + (1 << 39) - 256
        self._allocations[slot] = name, base, array.reshape(-1, copy=False).view(np.uint8)
        return base

    def read(self, addresses, size):
        if not addresses.size:
            return np.empty((0, size), np.uint8)
        name, data, offsets = self._locate(addresses, size, "read")
        self.stats.bytes_read[name] += offsets.size * size
        self.last_read = name, offsets.size * size
        return _gather(data, offsets, size)

    def write(self, addresses, values):
        if not addresses.size:
            return
        name, data, offsets = self._locate(addresses, values.shape[1], "write")
        if not data.flags.writeable:
            raise Fault(f"write to read-only {name}")
        if self.dry and name not in self.copies:
            data = self.copies[name] = data.copy()
        self.stats.bytes_written[name] += values.size
        _scatter(data, offsets, values)

    def _locate(self, addresses, size, verb):
        low, high = int(addresses.min()), int(addresses.max()) + size
        if low >> 40 not in self._allocations:
            raise Fault(f"{verb} at {low:#x}, which is near no allocation")
        name, base, data = self._allocations[low >> 40]
        if low < base or high > base + data.size:
            raise Fault(f"{verb} of bytes {low - base}..{high - base} of {name}[{data.size}]")
        return name, self.copies.get(name, data), addresses - base


class Lds:
    """The LDS of a batch of workgroups. Addresses and lane masks are [workgroups, 64]."""

    def __init__(self, data):
        self.data = data  # uint8 [workgroups, bytes]

    def read(self, addresses, lanes, size):
        return _gather(self.data.reshape(-1), self.locate(addresses, lanes, size), size)

    def write(self, addresses, lanes, values):
        offsets = self.locate(addresses, lanes, values.shape[-1])
        _scatter(self.data.reshape(-1), offsets, values[lanes])

    def locate(self, addresses, lanes, size):
        groups, limit = self.data.shape
        end = int(addresses.max(initial=-size, where=lanes)) + size
        if end > limit:
            raise Fault(f"LDS access up to byte {end} of {limit}")
        return (addresses + limit * np.arange(groups)[:, None])[lanes]
