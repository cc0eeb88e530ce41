"""What a notebook uses to read its parameters and to show numbers, figures and claims.

Everything is displayed as ordinary output, so a notebook reads well in JupyterLab. Each output
also carries a record: what the web page shows in its place, and what else a build needs.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from inspect import cleandoc
from numbers import Integral
from typing import Any, SupportsFloat, TypeVar

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell
from IPython.display import display
from matplotlib.figure import Figure

from isotropy_icl._checks import whole_number
from isotropy_icl._devices import resolve_device
from isotropy_icl._project import check_profile
from isotropy_icl._values import read_value
from isotropy_icl.chapter import plots
from isotropy_icl.chapter.cards import Card, Checks
from isotropy_icl.chapter.figures import encoded_files
from isotropy_icl.chapter.markup import boxed
from isotropy_icl.chapter.sweeps import sweep
from isotropy_icl.errors import InputError
from isotropy_icl.stats import Estimate
from isotropy_icl.stats.numerals import typeset, without_e

# The key under which an output's metadata holds its record.
RECORD_KEY = "isotropy_icl"

_PIXELS_AN_INCH = 100
_DOWNLOADS = ((".csv", "text/csv", "Data (CSV)"), (".pdf", "application/pdf", "Figure (PDF)"))
_PARAMETERS_CELL = re.compile(r"^profile *: *str\b", re.MULTILINE)
_CODE = re.compile(r"(`+).*?\1", re.DOTALL)
# A missing number, an array's repr, or a TeX command that Python took for an escape.
_GARBLED = re.compile(r"\bnan\b|np\.\w+\(|tensor\(|[\a\b\f\r\v]")

_Size = TypeVar("_Size")


class Chapter:
    """A notebook's helper, which gives it seeds and shows its figures, tables and cards.

    It checks the annotated parameters in ``namespace``, and converts each to its declared type.
    In a live notebook this happens again whenever the parameters' cell is run.

    :param namespace: the notebook's ``globals()``.
    :param by_profile: each keyword names a parameter, and gives its value for each profile. That
        value is used when the parameter is ``None``.

    The parameters ``profile`` and ``device`` are required. Outside a notebook, what a chapter shows
    is printed as a dictionary.

    >>> from isotropy_icl.chapter import Chapter
    >>> profile: str = "smoke"
    >>> device: str = "cpu"
    >>> n_tasks: int = None
    >>> sizes = {"smoke": 100, "recorded": 10_000, "paper": 1_000_000}
    >>> chapter = Chapter(globals(), n_tasks=sizes)
    {'text/markdown': 'Profile `smoke`, on `cpu`.', 'text/plain': 'Profile `smoke`, on `cpu`.'}
    >>> def n_examples(count):
    ...     return n_tasks * count
    >>> chapter.sweep(n_examples, count=[1, 3])
       count  n_examples
    0      1         100
    1      3         300
    >>> chapter.size(smoke=2, recorded=20, paper=200)
    2
    >>> chapter.seed("tasks") == chapter.seed("tasks")
    True
    >>> chapter.say(f"We drew {n_tasks} tasks.")
    {'text/markdown': 'We drew 100 tasks.', 'text/plain': 'We drew 100 tasks.'}
    """

    def __init__(self, namespace: dict[str, Any], **by_profile: Mapping[str, object]) -> None:
        # The first call fixes the list, so annotations in later cells never become parameters.
        namespace.setdefault("_parameter_types", dict(namespace["__annotations__"]))
        self._namespace = namespace
        self._by_profile = by_profile
        self._cell = ""
        self._calls = itertools.count()

        plots.use_theme()
        self._read_parameters()
        shell = get_ipython()
        if shell is not None:
            self._follow_cells(shell)

    def _follow_cells(self, shell: InteractiveShell) -> None:
        """In place of the chapter that an earlier run of this cell made."""
        for event, hook in self._namespace.get("_chapter_hooks", {}).items():
            shell.events.unregister(event, hook)

        hooks = {"pre_run_cell": self._start, "post_run_cell": self._end}
        for event, hook in hooks.items():
            shell.events.register(event, hook)
        self._namespace["_chapter_hooks"] = hooks

    def _start(self, cell: ExecutionInfo) -> None:
        self._cell = cell.raw_cell or ""
        self._calls = itertools.count()

    def _end(self, _: object) -> None:
        if _PARAMETERS_CELL.search(self._cell):
            self._read_parameters()

    def _read_parameters(self) -> None:
        given = {}
        for name, kind in self._namespace["_parameter_types"].items():
            given[name] = read_value(name, self._namespace[name], kind)
        self.profile = check_profile(given["profile"])
        self.device = resolve_device(given["device"])
        self._seed = whole_number("seed", given.get("seed") or 0, 0)

        values = dict(given)
        for name, defaults in self._by_profile.items():
            if given[name] is None:
                values[name] = defaults[self.profile]
        self._namespace.update(values)

        del given["device"]  # the reader of a download may have no GPU
        _show(f"Profile `{self.profile}`, on `{self.device}`.", page="", values=values, given=given)

    def size(self, *, smoke: _Size, recorded: _Size, paper: _Size) -> _Size:
        """Choose by profile, for a size that is not worth a parameter.

        :param smoke: the size in a quick test.
        :param recorded: the size on the website.
        :param paper: the size in a long run.
        :returns: the one for this run's profile.
        """
        return {"smoke": smoke, "recorded": recorded, "paper": paper}[self.profile]

    def seed(self, name: str = "") -> int:
        """A seed that depends only on ``name`` and the notebook's ``seed`` parameter.

        :param name: what the seed is for. Without a name, each call in a cell gets another seed.
        :returns: a whole number, which is the same when the cell is run again.
        """
        purpose = name or (self._cell, next(self._calls))
        digest = hashlib.sha256(f"{self._seed} {purpose}".encode()).digest()
        return int.from_bytes(digest[:4])

    def sweep(self, measure: Callable[..., object], /, **axes: Iterable[object]) -> pd.DataFrame:
        """Call ``measure`` at each combination of the axes, and return a tidy table.

        If ``measure`` has a parameter ``seed`` that is no axis, it gets a seed that depends on its
        name and the point. So to repeat a measurement, add an axis such as ``repeat=range(10)``.
        ``measure`` may return:

        - a number, or anything that `Estimate.of` takes, in a column named after the function;
        - a dictionary of those, or of equally long arrays, with a column for each key;
        - a table, or a list of dictionaries, for several rows.

        :param measure: a function with a parameter for each axis.
        :param axes: each keyword names an axis and gives its values. The last changes fastest.
        :returns: a column for each axis, and then what was measured. Rates and estimates bring
            their intervals: see `Estimate.columns`.
        """
        return sweep(measure, axes, self.seed)

    def say(self, text: str) -> None:
        """Show a paragraph that holds numbers from this run.

        :param text: Markdown.
        """
        _show(_prose(text))

    def solution(self, text: str) -> None:
        """Show the answer to an exercise, folded. Call it in a cell tagged ``solution``.

        :param text: Markdown.
        """
        text = _prose(text)
        _show(f"<details><summary>Solution</summary>\n\n{text}\n\n</details>", page=text)

    def provenance(self, text: str) -> None:
        """Say which results were recorded rather than computed here. The status page repeats it.

        :param text: Markdown.
        """
        text = _prose(text)
        _show(text, page=boxed("provenance", text), provenance=text)

    def figure(
        self,
        figure: Figure,
        name: str,
        *,
        caption: str,
        alt: str,
        data: pd.DataFrame | Mapping[str, pd.DataFrame],
    ) -> None:
        """Show a figure, and offer it as PDF and its numbers as CSV.

        :param figure: a Matplotlib figure, which this closes.
        :param name: lower-case words joined by hyphens, for its files and for links to it.
        :param caption: what to see in it, in Markdown.
        :param alt: what it shows, in plain text, for a reader who cannot see it.
        :param data: every number that it draws. Several tables, given by name, are stacked under
            a first column ``part``.
        """
        name = _slug(name)
        caption = _prose(caption)
        alt = " ".join(alt.split())
        if isinstance(data, Mapping):
            data = pd.concat(data, names=["part"]).reset_index(level="part")

        plots.find_fonts(figure)
        plt.close(figure)
        files = encoded_files(figure, data)
        width = round(_PIXELS_AN_INCH * figure.get_figwidth())
        height = round(_PIXELS_AN_INCH * figure.get_figheight())

        record = {"name": name, "caption": caption, "alt": alt, "width": width, "files": files}
        metadata = {"image/png": {"width": width, "height": height}, RECORD_KEY: {"figure": record}}
        display({"image/png": files[".png"], "text/plain": alt}, raw=True, metadata=metadata)
        _show(caption, page="")
        links = {"text/html": _download_links(name, files)}
        display(links, raw=True, metadata={RECORD_KEY: {"page": ""}})

    def table(self, frame: pd.DataFrame, caption: str = "", number_format: str = ".3g") -> None:
        """Show a table without its index.

        :param frame: its cells are shown as plain text, and a missing one as a dash.
        :param caption: what to see in it, in Markdown.
        :param number_format: how to write numbers that are not whole, as in an f-string.
        """
        cells = frame.astype(object).map(_cell, spec=number_format)
        with pd.option_context("display.max_colwidth", None):
            html = cells.to_html(index=False, border=0, classes="table", justify="left")
        shown = {"text/html": html, "text/plain": cells.to_string(index=False)}
        display(shown, raw=True, metadata={RECORD_KEY: {"page": boxed("scrolls", html)}})

        caption = _prose(caption)
        _show(caption, page=boxed("result-note", caption))

    def claim(
        self,
        name: str,
        reference: str,
        statement: str,
        *,
        check: Checks | None,
        evidence: str,
        correction: tuple[str, Checks] | None = None,
        control: tuple[str, Checks] | None = None,
        slip: bool = False,
    ) -> None:
        """State a claim on a card, whose verdict is computed from its checks.

        A claim about several models, or in several parts, gives a dictionary from each row's name
        to its check. Each row then has its own number and verdict, and the card takes the worst.
        Give the correction and the control as dictionaries with the same names.

        :param name: lower-case words joined by hyphens, for links to the card.
        :param reference: where the claim is made, such as ``"Theorem 5"`` or ``"This book"``.
        :param statement: the claim, in Markdown.
        :param check: what decides the verdict. With ``None`` the claim is "not tested".
        :param evidence: what was run, and the sample size. The check adds what it found.
        :param correction: a mended statement with its own check, used if ``check`` fails.
        :param control: a wrong model or formula, as in ``"a bound without ψ"``, put through the
            same check. If that passes too, the claim is inconclusive.
        :param slip: it is about a slip of the pen, which the tally leaves out.
        """
        mended, mended_checks = correction or (None, None)
        if check is None:  # with no test, a control has nothing to show
            control = None
        wrong, control_checks = control or (None, None)
        card = Card(
            name=_slug(name),
            reference=reference,
            statement=_prose(statement),
            evidence=_prose(evidence),
            stated=check,
            correction=mended and _prose(mended),
            corrected=mended_checks,
            wrong=wrong and _prose(wrong),
            control=control_checks,
            slip=slip,
        )
        _show(card.for_notebook(), page=card.for_page(), claim=card.record())


def _show(markdown: str, **record: object) -> None:
    shown = {"text/markdown": markdown, "text/plain": markdown}
    display(shown, raw=True, metadata={RECORD_KEY: {"page": markdown, **record}})


def _download_links(name: str, files: Mapping[str, str]) -> str:
    links = []
    for ending, media, title in _DOWNLOADS:
        address = f"data:{media};base64,{files[ending]}"
        links.append(f'<a download="{name}{ending}" href="{address}">{title}</a>')
    return " · ".join(links)


def _prose(text: str) -> str:
    garbled = _GARBLED.search(_CODE.sub("", text))
    if garbled:
        raise InputError(f"This text holds {garbled[0]!r}, which is no use to a reader: {text!r}")
    return without_e(cleandoc(text))


def _slug(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise InputError(f"The name {name!r} must be lower-case words joined by hyphens.")
    return name


def _cell(value: object, spec: str) -> str:
    if pd.isna(value) is True:
        return "–"
    if isinstance(value, float):
        return typeset(value, spec)
    # NumPy's text and truth values pass for numbers too.
    if isinstance(value, str | Integral | np.bool_):
        return str(value)
    return format(value, spec) if isinstance(value, SupportsFloat | Estimate) else str(value)
