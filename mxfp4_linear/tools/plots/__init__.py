"""Results as pictures. These need matplotlib, the `plot` extra."""
