"""The AMD backends, tested by executing their machine code on the CPU. See docs/amd.md."""
