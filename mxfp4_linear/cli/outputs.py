"""Files that a command writes at the end of a long run, checked before it begins."""

import importlib.util
import os
from pathlib import Path


def require_writable(file: Path) -> None:
    if file.is_dir():
        raise ValueError(f"cannot write {file}: it is a folder")
    if not file.exists() and not os.access(file.parent, os.W_OK):
        raise ValueError(f"cannot write {file}: {file.parent} is missing or read-only")
    if file.exists() and not os.access(file, os.W_OK):
        raise ValueError(f"cannot write {file}: it is read-only")


def require_drawable(image: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    if image.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw {image}: end its name in .png, .svg or .pdf")
    require_writable(image)
