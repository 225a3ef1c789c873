"""Writing a figure to a file."""

import io
import os
from pathlib import Path

from matplotlib.figure import Figure


def save(figure: Figure, path: str | os.PathLike[str], dpi: int) -> None:
    """Draws in memory first. matplotlib draws SVG into the open file, which Ctrl-C would cut."""
    file, picture = Path(path), io.BytesIO()
    suffix = file.suffix or ".png"
    figure.savefig(picture, format=suffix[1:], dpi=dpi)
    file.with_suffix(suffix).write_bytes(picture.getvalue())
