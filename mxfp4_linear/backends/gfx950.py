"""MI355X and MI350X."""

from mxfp4_linear.backends.amd import AmdBackend
from mxfp4_linear.planning.amd.chips import MI355X

BACKEND = AmdBackend(MI355X)
