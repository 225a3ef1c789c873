"""What the emulator's two commands share."""

from mxfp4_linear.planning import devices
from tests.gfx950 import replay, stalls
from tests.gfx950.gpu import LDS_BYTES


def emulated_family(device):
    family = devices.family_named(device)
    if family.name not in LDS_BYTES:
        raise ValueError(f"only mi355x and mi300x are emulated, not {device}")
    return family


def work_done(gpu):
    """Of two GEMMs, the trips add up and the lesser `bytes_per_trip` stands."""
    kernels = [_of_kernel(launch) for launch in gpu.launches]
    gemms = [kernel for kernel in kernels if "trips" in kernel]
    return {
        "launches": len(gpu.launches),
        "trips": sum(gemm["trips"] for gemm in gemms),
        "bytes_per_trip": min((gemm["bytes_per_trip"] for gemm in gemms), default=0),
        "matrix_share": min((gemm["matrix_share"] for gemm in gemms), default=None),
        "instructions": sum(launch.stats.executed.total() for launch in gpu.launches),
        "bytes_read": sum(launch.stats.bytes_read.total() for launch in gpu.launches),
        "kernels": kernels,
    }


def _of_kernel(launch):
    figures = stalls.of_gemm(launch) or {}
    if figures:
        figures["matrix_share"] = replay.matrix_share(launch)
    return {
        "name": launch.name,
        "grid": launch.grid,
        "instructions_per_wave": launch.stats.executed.total() // launch.stats.waves,
        "bytes_read": dict(launch.stats.bytes_read),
        **figures,
    }
