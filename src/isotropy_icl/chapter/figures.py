"""The files that a figure becomes."""

import base64
import io
from copy import deepcopy

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from isotropy_icl.tables import to_csv

_DPI = 180
_PHONE_WIDTH = 4.0  # inches
_MARGIN = 0.1  # inches
# So that the same figure gives the same bytes.
_UNDATED = {"png": {"Software": None}, "pdf": {"CreationDate": None}}


def encoded_files(figure: Figure, data: pd.DataFrame) -> dict[str, str]:
    """Each file in Base64, by the ending of its name."""
    narrow = stacked(figure)
    # With the theme's setting, a figure whose layout engine is removed would get a new one.
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        _freeze_layout(figure)
        _freeze_layout(narrow)
        # Cropped to what is drawn, so that a legend which is wider than a phone is not cut off.
        drawn = narrow.get_tightbbox().padded(_MARGIN)
        files = {
            ".png": _saved(figure, "png"),
            "-narrow.png": _saved(narrow, "png", crop=drawn),
            ".pdf": _saved(figure, "pdf"),
            ".csv": to_csv(data).encode(),
        }
    return {ending: base64.b64encode(content).decode() for ending, content in files.items()}


def stacked(figure: Figure) -> Figure:
    """A copy with the panels in one narrow column, as a phone shows them."""
    narrow = deepcopy(figure)
    places = {axes: axes.get_subplotspec() for axes in narrow.axes}
    panels = [axes for axes, place in places.items() if place is not None]
    grids = [place.get_gridspec() for place in places.values() if place is not None]
    n_rows = max((grid.nrows for grid in grids), default=1)

    column = narrow.add_gridspec(max(len(panels), 1), 1)
    for row, axes in enumerate(panels):
        axes.set_subplotspec(column[row])
        axes.tick_params(labelleft=True, labelbottom=True)

    panel_height = figure.get_figheight() / n_rows
    narrow.set_size_inches(_PHONE_WIDTH, panel_height * column.nrows)
    return narrow


def _freeze_layout(figure: Figure) -> None:
    """Place the panels once, and remove the layout engine, which makes each save draw twice."""
    figure.set_dpi(_DPI)
    engine = figure.get_layout_engine()
    if engine:
        engine.execute(figure)
    figure.set_layout_engine(None)


def _saved(figure: Figure, kind: str, crop: Bbox | None = None) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=_DPI, metadata=_UNDATED[kind], bbox_inches=crop)
    return content.getvalue()
