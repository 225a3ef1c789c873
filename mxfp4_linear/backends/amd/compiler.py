"""What AMD's kernels in plain Triton ask of the compiler."""

import functools
from typing import Any

import triton


def triton_options() -> dict[str, int]:
    return _matrix_core_options(triton.runtime.driver.active)


@functools.cache
def _matrix_core_options(driver: Any) -> dict[str, int]:
    """16 x 16 matrix instructions suit the layout. NVIDIA's compiler refuses the option."""
    return {"matrix_instr_nonkdim": 16} if driver.get_current_target().backend == "hip" else {}
