"""One look for every figure, and the curve with an uncertainty band that most of them draw."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import NullLocator
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from isotropy_icl.errors import unknown_name
from isotropy_icl.stats.estimates import Estimate, interval_columns

# Okabe and Ito's colour-blind-safe palette.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#555555"
DIVERGING = "RdBu_r"

_FONT = "DejaVu Sans"
_PAGE_WIDTH = 7.6
_INK = "#262626"
_THEME = {
    "axes.axisbelow": True,
    "axes.edgecolor": _INK,
    "axes.grid": True,
    "axes.labelcolor": _INK,
    "axes.labelsize": 10,
    "axes.prop_cycle": plt.cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "font.family": _FONT,
    "font.size": 9,
    "grid.color": "#ebebeb",
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markeredgewidth": 0,
    "lines.markersize": 4.5,
    "lines.solid_capstyle": "round",
    "patch.edgecolor": "white",
    "patch.force_edgecolor": True,
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
    "text.color": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
}


def use_theme() -> None:
    pd.set_option("display.float_format", _short_number)
    plt.style.use(_THEME)


def _short_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def find_fonts(figure: Figure) -> None:
    """Give text that the theme's font cannot draw, such as Chinese, an installed font that can."""
    for axes in figure.axes:  # ticks get their text when it is asked for
        axes.get_xticklabels()
        axes.get_yticklabels()
    texts = figure.findobj(Text)
    letters = "".join(text.get_text() for text in texts)
    lacking = {ord(letter) for letter in letters if letter.isprintable()}
    own_font = font_manager.get_font(font_manager.findfont(_FONT))
    lacking -= own_font.get_charmap().keys()
    if not lacking:
        return

    families = [_FONT, *_families_that_draw(lacking)]
    for text in texts:
        text.set_fontfamily(families)


def _families_that_draw(letters: set[int]) -> list[str]:
    families = []
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError, NotImplementedError):  # such as a font of bitmaps
            font = font_manager.get_font(path)
            covered = letters & font.get_charmap().keys()
            if covered:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                letters = letters - covered
    return families


def ordered_colors(n: int) -> list[ColorType]:
    """Colours for curves that have an order, such as growing K.

    :param n: the number of curves.
    :returns: that many colours, from dark to light.

    >>> from isotropy_icl.chapter import plots
    >>> from matplotlib.colors import to_hex
    >>> [to_hex(color) for color in plots.ordered_colors(2)]
    ['#471365', '#4ec36b']
    """
    return list(plt.get_cmap("viridis")(np.linspace(0.05, 0.72, n)))


def panels(n: int = 1, columns: int = 2, height: float = 3.1, **shared: Any) -> tuple[Figure, Any]:
    """A figure as wide as the page. A phone shows its panels in one column.

    :param n: the number of panels.
    :param columns: the most panels in a row.
    :param height: of a row, in inches.
    :param shared: passed to Matplotlib's ``subplots``, as in ``sharey=True``.
    :returns: the figure, and its one axes or a flat array of ``n``.

    >>> from isotropy_icl.chapter import plots
    >>> figure, (left, right) = plots.panels(2, sharey=True)
    >>> figure.get_size_inches()
    array([7.6, 3.1])
    """
    columns = min(columns, n)
    rows = math.ceil(n / columns)
    width = _PAGE_WIDTH if n > 1 else 0.78 * _PAGE_WIDTH
    size = (width, rows * height)
    figure, grid = plt.subplots(rows, columns, figsize=size, squeeze=False, **shared)

    all_axes = grid.ravel()
    for spare in all_axes[n:]:
        spare.remove()
    return figure, all_axes[:n] if n > 1 else all_axes[0]


def curve(
    axes: Axes, x: ArrayLike, measured: object, label: str | None = None, **style: Any
) -> None:
    """Draw points and their 95% band.

    Set a logarithmic y-scale first: a value of 0 is then drawn as a triangle at its upper limit.

    :param axes: where to draw.
    :param x: a position for each value.
    :param measured: anything that `Estimate.of` takes.
    :param label: the curve's name in the legend.
    :param style: passed to Matplotlib's ``plot``.

    >>> from isotropy_icl.chapter import plots
    >>> from isotropy_icl.stats import Estimate
    >>> figure, axes = plots.panels()
    >>> plots.curve(axes, [1, 2, 4], Estimate.frequency([50, 20, 5], 100), "measured")
    >>> axes.lines[0].get_ydata()
    array([0.5 , 0.2 , 0.05])
    """
    x = np.asarray(x)
    estimate = Estimate.of(measured)
    low, high = estimate.interval()
    unseen = (estimate.value <= 0) & (axes.get_yscale() == "log")
    values = np.where(unseen, np.nan, estimate.value)
    low = np.where(unseen, np.nan, low)

    style.setdefault("marker", "o")
    (line,) = axes.plot(x, values, label=label, **style)
    color = line.get_color()
    axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    if unseen.any():
        axes.plot(x[unseen], high[unseen], "v", color=color, markersize=6)


def curves(
    axes: Axes,
    table: pd.DataFrame,
    x: str,
    y: str,
    by: str | None = None,
    label: str | Callable[..., str] | None = None,
    **style: Any,
) -> None:
    """Draw one column of a table against another, with its band if it has one.

    :param axes: where to draw.
    :param table: a tidy table, such as `Chapter.sweep` returns.
    :param x: the column along the x-axis.
    :param y: the column along the y-axis.
    :param by: a column with a curve for each of its values. Numbers get ordered colours, and
        anything else gets the palette and a marker of its own.
    :param label: turns a value of ``by`` into the curve's name: a pattern such as ``"r = {:g}"``,
        or a function. Without ``by``, it is the one curve's name.
    :param style: passed to Matplotlib's ``plot``.

    >>> import pandas as pd
    >>> from isotropy_icl.chapter import plots
    >>> table = pd.DataFrame({"rank": [1, 1, 2, 2], "count": [3, 9, 3, 9]})
    >>> table["error"] = [0.5, 0.4, 0.2, 0.1]
    >>> figure, axes = plots.panels()
    >>> plots.curves(axes, table, "count", "error", by="rank", label="r = {:g}")
    >>> [line.get_label() for line in axes.lines]
    ['r = 1', 'r = 2']
    """
    for column in filter(None, [x, y, by]):
        if column not in table:
            raise unknown_name("column", column, map(str, table))

    groups = list(table.groupby(by, sort=False)) if by else [(None, table)]
    is_ordered = by is not None and pd.api.types.is_numeric_dtype(table[by])
    colors = ordered_colors(len(groups)) if is_ordered else cycle(COLORS)
    markers = cycle("o" if is_ordered else "osD^P")
    has_band = interval_columns(table, y) or f"{y}_se" in table

    for (key, rows), color, marker in zip(groups, colors, markers, strict=False):
        if callable(label):
            name: str | None = label(key)
        else:
            name = (label or "{}").format(key) if by else label
        measured = Estimate.read(rows, y) if has_band else rows[y]
        own_style = {"color": color, "marker": marker, **style}
        curve(axes, rows[x], measured, name, **own_style)


def cells(matrix: ArrayLike, name: str) -> pd.DataFrame:
    """A heat map's data, as a tidy table.

    :param matrix: what the heat map shows.
    :param name: the column for its entries.
    :returns: ``row`` and ``column``, counted from 1, and the entry.

    >>> from isotropy_icl.chapter import plots
    >>> plots.cells([[7, 8]], "weight")
       row  column  weight
    0    1       1       7
    1    1       2       8
    """
    values = np.asarray(matrix)
    row, column = np.indices(values.shape).reshape(2, -1) + 1
    return pd.DataFrame({"row": row, "column": column, name: values.ravel()})


def log_x(axes: Axes, ticks: ArrayLike) -> None:
    """Make the x-axis logarithmic, and label it with plain numbers.

    :param axes: the panel to change.
    :param ticks: where the labels go.

    >>> from isotropy_icl.chapter import plots
    >>> figure, axes = plots.panels()
    >>> plots.log_x(axes, [1, 10, 100])
    >>> [label.get_text() for label in axes.get_xticklabels()]
    ['1', '10', '100']
    """
    places = np.asarray(ticks)
    axes.set_xscale("log")
    axes.set_xticks(places, [f"{place:g}" for place in places])
    axes.xaxis.set_minor_locator(NullLocator())
