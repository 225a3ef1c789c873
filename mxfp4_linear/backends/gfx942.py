"""MI300X and MI325X."""

from mxfp4_linear.backends.amd import AmdBackend
from mxfp4_linear.planning.amd.chips import MI300X

BACKEND = AmdBackend(MI300X)
