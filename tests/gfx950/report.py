"""What the emulator's two commands share."""

from mxfp4_linear.planning import devices
from tests.gfx950.gpu import LDS_BYTES


def emulated_family(device):
    family = devices.family_named(device)
    if family.name not in LDS_BYTES:
        raise ValueError(f"only mi355x and mi300x are emulated, not {device}")
    return family


def work_done(gpu):
    return {
        "launches": len(gpu.launches),
        "instructions": sum(launch.stats.executed.total() for launch in gpu.launches),
        "bytes_read": sum(launch.stats.bytes_read.total() for launch in gpu.launches),
        "kernels": [
            {
                "name": launch.name,
                "grid": launch.grid,
                "instructions_per_wave": launch.stats.executed.total() // launch.stats.waves,
                "bytes_read": dict(launch.stats.bytes_read),
            }
            for launch in gpu.launches
        ],
    }
