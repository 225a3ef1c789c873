"""gfx950 instructions for Gluon kernels, which are launched with `extern_libs=LIBRARY`."""

import hashlib
from pathlib import Path

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import core

_SOURCE = Path(__file__).with_suffix(".ll")
LIBRARY = (("mxfp4", str(_SOURCE)),)
# Triton 3.6 knows a library by its path alone, and would reuse kernels built on an earlier one.
_DIGEST = gl.constexpr(hashlib.sha256(_SOURCE.read_bytes()).hexdigest())


@core.builtin
def _call(name, result, *arguments, is_pure=True, _semantic=None):
    name, result, is_pure = map(core._unwrap_if_constexpr, (name, result, is_pure))
    signature = {tuple(argument.dtype for argument in arguments): (f"mxfp4_{name}", result)}
    return core.extern_elementwise("", "", [*arguments], signature, is_pure, _semantic=_semantic)


@gluon.jit
def wave_number():
    """Of this wave in its program. Triton takes it for a scalar that all waves agree on."""
    gl.static_assert(_DIGEST != "")
    return _call("wave", gl.int32)


@gluon.jit
def keep_order():
    """The compiler's scheduler moves no instruction past this point."""
    gl.static_assert(_DIGEST != "")
    _call("keep_order", gl.int32, is_pure=False)


@gluon.jit
def from_here(words):
    """The same words. Earlier passes cannot move their uses, and so the wait for them, up."""
    return _call("from_here", gl.int32, words, is_pure=False)


@gluon.jit
def larger_halves(a, b):
    """The larger of each unsigned half of two words."""
    return _call("larger_halves", gl.int32, a, b)


@gluon.jit
def interleave(a, b):
    """From a and b of four groups of 16 lanes: (a0, b0, a1, b1) and (a2, b2, a3, b3)."""
    both = _call("interleave", gl.int64, a, b)
    return both.to(gl.int32), (both >> 32).to(gl.int32)


@gluon.jit
def widen(codes, scale, BYTE: gl.constexpr):
    """The two bf16 values of one byte of E2M1 codes. Only the exponent of `scale` counts."""
    return _call("widen", gl.int32, codes, scale, gl.to_tensor(BYTE))


@gluon.jit
def to_fp4(a, b, c, d, scale):
    """A word of E2M1 codes from four pairs of bf16, divided by `scale`."""
    return _call("to_fp4", gl.int32, a, b, c, d, scale)


@gluon.jit
def to_fp8(a, b, scale):
    """A word of E4M3 codes from two pairs of bf16, divided by `scale`."""
    return _call("to_fp8", gl.int32, a, b, scale)
