"""A source checkpoint to an MXFP4 checkpoint, streamed tensor by tensor."""

from weight_tools.convert.recipe import Recipe
from weight_tools.convert.report import Report
from weight_tools.convert.run import convert

__all__ = ["Recipe", "Report", "convert"]
