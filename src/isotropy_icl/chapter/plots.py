"""One look for every figure, and the curve with an uncertainty band that most of them draw."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike

from isotropy_icl.stats.estimates import Estimate, interval_columns

# Okabe and Ito's colour-blind-safe palette.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#555555"
DIVERGING = "RdBu_r"

_FONT = "DejaVu Sans"
_PAGE_WIDTH = 7.6
_PHONE_WIDTH = 4.0


def use_theme() -> None:
    pd.set_option("display.float_format", lambda x: f"{x:.0f}" if abs(x) >= 1000 else f"{x:.4g}")
    sizes = dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.title_fontsize"], 9)
    sns.set_theme(
        style="ticks",
        palette=list(COLORS),
        font=_FONT,
        rc={
            **sizes,
            "axes.grid": True,
            "axes.labelsize": 10,
            "axes.linewidth": 0.8,
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 10,
            "figure.constrained_layout.use": True,
            "font.size": 9,
            "grid.color": "#ebebeb",
            "legend.fontsize": 8.5,
            "legend.frameon": False,
            "lines.linewidth": 1.6,
            "lines.markeredgewidth": 0,
            "lines.markersize": 4.5,
            "pdf.fonttype": 42,  # TrueType, which publishers ask for
        },
    )


def find_fonts(figure: Figure) -> None:
    """Give text that the theme's font cannot draw, such as Chinese, an installed font that can."""
    for axes in figure.axes:
        axes.get_xticklabels(), axes.get_yticklabels()  # ticks get their text when it is asked for
    texts, families = figure.findobj(Text), [_FONT]
    lacking = {ord(letter) for text in texts for letter in text.get_text() if letter.isprintable()}
    lacking -= font_manager.get_font(font_manager.findfont(_FONT)).get_charmap().keys()
    for path in sorted(font_manager.findSystemFonts()) if lacking else []:
        with suppress(OSError, RuntimeError, NotImplementedError):  # such as a font of bitmaps
            font = font_manager.get_font(path)
            if covered := lacking & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                lacking -= covered
    for text in texts if len(families) > 1 else []:
        text.set_fontfamily(families)


def ordered_colors(n: int) -> list[Any]:
    """Colours for curves that have an order, such as growing K."""
    return list(plt.get_cmap("viridis")(np.linspace(0.05, 0.72, n)))


def panels(n: int = 1, columns: int = 2, height: float = 3.1, **shared: Any) -> tuple[Figure, Any]:
    """A figure with one axes, or a flat array of ``n``. ``height`` is inches a row."""
    columns = min(columns, n)
    rows = -(-n // columns)
    width = _PAGE_WIDTH if n > 1 else 0.78 * _PAGE_WIDTH
    figure, grid = plt.subplots(
        rows, columns, figsize=(width, rows * height), squeeze=False, **shared
    )
    for spare in grid.ravel()[n:]:
        spare.remove()
    return figure, grid.ravel()[:n] if n > 1 else grid[0, 0]


def curve(axes: Axes, x: ArrayLike, measured: Any, label: str | None = None, **style: Any) -> None:
    """Points and their 95% band, from rates or an `Estimate`.

    Set a logarithmic y-scale first: a value of 0 is then drawn as a triangle at its upper limit.
    """
    estimate, x = Estimate.of(measured), np.asarray(x)
    low, high = estimate.interval()
    unseen = (estimate.value <= 0) & (axes.get_yscale() == "log")
    shown = np.where(unseen, np.nan, estimate.value)
    (line,) = axes.plot(x, shown, label=label, **{"marker": "o", **style})
    color = line.get_color()
    axes.fill_between(x, np.where(unseen, np.nan, low), high, color=color, alpha=0.2, linewidth=0)
    if unseen.any():
        axes.plot(x[unseen], high[unseen], "v", color=color, markersize=6)


def curves(
    axes: Axes,
    table: pd.DataFrame,
    x: str,
    y: str,
    by: str | None = None,
    label: str | Callable[[Any], str] | None = None,
    **style: Any,
) -> None:
    """Column ``y`` of a table against column ``x``, with its band if it has one.

    There is a curve for each value of ``by``, which ``label`` formats, as in ``"r = {:g}"``.
    Numbers get ordered colours, and anything else the palette and its own marker.
    """
    groups = list(table.groupby(by, sort=False)) if by else [(None, table)]
    ordered = by is not None and pd.api.types.is_numeric_dtype(table[by])
    colors = ordered_colors(len(groups)) if ordered else cycle(COLORS)
    banded = y not in table or interval_columns(table, y) or f"{y}_se" in table
    markers = cycle("o" if ordered else "osD^P")
    for (key, rows), color, marker in zip(groups, colors, markers, strict=False):
        name = label(key) if callable(label) else (label or "{}").format(key) if by else label
        measured = Estimate.read(rows, y) if banded else rows[y]
        curve(axes, rows[x], measured, name, **{"color": color, "marker": marker, **style})


def cells(matrix: ArrayLike, name: str) -> pd.DataFrame:
    """A heat map's data: ``row`` and ``column``, from 1, and the entry under ``name``."""
    values = np.asarray(matrix)
    row, column = np.indices(values.shape).reshape(2, -1) + 1
    return pd.DataFrame({"row": row, "column": column, name: values.ravel()})


def log_x(axes: Axes, ticks: ArrayLike) -> None:
    """A logarithmic x-axis, labelled with plain numbers at ``ticks``."""
    axes.set_xscale("log")
    axes.set_xticks(np.asarray(ticks), [f"{tick:g}" for tick in np.asarray(ticks)])
    axes.xaxis.set_minor_locator(NullLocator())


def stacked(figure: Figure) -> Figure:
    """A copy with the panels in one narrow column, as a phone shows them."""
    narrow = deepcopy(figure)
    places = {axes: spec for axes in narrow.axes if (spec := axes.get_subplotspec()) is not None}
    rows = max((spec.get_gridspec().nrows for spec in places.values()), default=1)
    column = narrow.add_gridspec(max(len(places), 1), 1)
    for row, axes in enumerate(places):
        axes.set_subplotspec(column[row])
        axes.tick_params(labelleft=True, labelbottom=True)
    narrow.set_size_inches(_PHONE_WIDTH, figure.get_figheight() / rows * column.nrows)
    return narrow
