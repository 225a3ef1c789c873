"""All that a server's quantization method does, without importing any server.

An adapter registers itself, makes parameters and says when they are loaded. `mxfp4 check` asks the
same code what a server would do.
"""

NAME = "mxfp4_linear"
