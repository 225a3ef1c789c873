from types import SimpleNamespace

import pytest
from matplotlib.backends.backend_svg import RendererSVG

from mxfp4_linear.tools.plots.errors import plot_errors
from mxfp4_linear.tools.plots.speed import plot_speed
from mxfp4_linear.tools.shapes import Shape

TIMES = {"mxfp4_linear": 2.0, "bf16": 4.0, "read_floor": 1.0}
ROW = SimpleNamespace(shape=Shape(1, 64, 64), microseconds=TIMES, activations="bf16")
EVALUATION = SimpleNamespace(error_by_layer=[0.1, 0.2], kl=0.1, activations=["bf16"])

each_plot = pytest.mark.parametrize(
    "plot",
    [lambda path: plot_speed([ROW], path, "a GPU"), lambda path: plot_errors(EVALUATION, path)],
    ids=["speed", "errors"],
)


@each_plot
def test_the_name_chooses_the_format(plot, tmp_path):
    for name in "a.SVG", "b.pdf", "c":
        plot(tmp_path / name)
    starts = {path.name: path.read_bytes()[:4] for path in tmp_path.iterdir()}
    assert starts == {"a.SVG": b"<?xm", "b.pdf": b"%PDF", "c.png": b"\x89PNG"}


@each_plot
def test_ctrl_c_while_drawing_leaves_the_earlier_picture(plot, tmp_path, monkeypatch):
    def interrupt(renderer):
        raise KeyboardInterrupt

    picture = tmp_path / "picture.svg"
    picture.write_text("earlier")
    monkeypatch.setattr(RendererSVG, "finalize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        plot(picture)
    assert picture.read_text() == "earlier"
