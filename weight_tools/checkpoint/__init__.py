"""Checkpoints on disk: what their formats mean, and reading and writing them tensor by tensor."""
