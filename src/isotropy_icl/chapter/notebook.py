"""What a notebook uses to read its parameters and to show numbers, figures and claims.

Everything is displayed as ordinary output, so a notebook reads well in JupyterLab. Each output
also carries a record, from which a build lays out the web page and lists the claims.
"""

import base64
import hashlib
import io
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from inspect import cleandoc
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

from isotropy_icl._checks import whole_number
from isotropy_icl._csv import to_csv
from isotropy_icl._devices import resolve_device
from isotropy_icl._project import check_profile
from isotropy_icl._values import read_value
from isotropy_icl.chapter import plots
from isotropy_icl.chapter.claims import Claim, Verdict, judge
from isotropy_icl.chapter.sweeps import sweep
from isotropy_icl.errors import InputError
from isotropy_icl.stats import Check
from isotropy_icl.stats.estimates import format_number

# The key under which an output's metadata holds its record.
RECORD_KEY = "isotropy_icl"

_DPI = 180
_DOWNLOADS = (("csv", "text/csv", "Data (CSV)"), ("pdf", "application/pdf", "Figure (PDF)"))


class Chapter:
    """Checks the annotated parameters in ``namespace``, and puts them back in their declared types.

    Each keyword names a parameter, and gives its value for each profile in case it is ``None``.
    In a live notebook all this happens again whenever the parameters' cell is run.
    """

    def __init__(self, namespace: dict[str, Any], **by_profile: Mapping[str, Any]) -> None:
        # The first call fixes the list, so annotations in later cells never become parameters.
        namespace.setdefault("_parameter_types", dict(namespace["__annotations__"]))
        self._namespace, self._by_profile = namespace, by_profile
        self._cell, self._calls = "", itertools.count()
        plots.use_theme()
        self._read_parameters()
        if shell := get_ipython():
            for hook in namespace.get("_chapter_hooks", {}).items():
                shell.events.unregister(*hook)
            namespace["_chapter_hooks"] = {"pre_run_cell": self._start, "post_run_cell": self._end}
            for hook in namespace["_chapter_hooks"].items():
                shell.events.register(*hook)

    def _start(self, cell: Any) -> None:
        self._cell, self._calls = cell.raw_cell, itertools.count()

    def _end(self, _: Any) -> None:
        if re.search(r"^profile *: *str\b", self._cell, flags=re.MULTILINE):
            self._read_parameters()

    def _read_parameters(self) -> None:
        declared = self._namespace["_parameter_types"].items()
        given = {name: read_value(name, self._namespace[name], kind) for name, kind in declared}
        self.profile = check_profile(given["profile"])
        self.device = resolve_device(given["device"])
        self._seed = whole_number("seed", given.get("seed") or 0, 0)
        unset = [name for name in self._by_profile if given[name] is None]
        values = given | {name: self._by_profile[name][self.profile] for name in unset}
        self._namespace.update(values)
        summary = f"Profile `{self.profile}`, on `{self.device}`."
        _show(summary, kind="parameters", values=values, given=given, device=str(self.device))

    def size(self, *, smoke: Any, recorded: Any, paper: Any) -> Any:
        """Choose by profile, for a size that is not worth a parameter."""
        return {"smoke": smoke, "recorded": recorded, "paper": paper}[self.profile]

    def seed(self, name: str = "") -> int:
        """A seed that depends only on ``name`` and the notebook's ``seed`` parameter.

        Without a name, each call in a cell gets another. Either way, a cell that is run again
        gets the same seeds.
        """
        text = f"{self._seed} {name or (self._cell, next(self._calls))}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])

    def sweep(self, measure: Callable[..., Any], /, **axes: Iterable[Any]) -> pd.DataFrame:
        """Call ``measure`` at each combination of the axes, and return a tidy table.

        The table has a column for each axis, the last changing fastest. If ``measure`` has a
        parameter ``seed`` that is no axis, it gets one that depends on its name and the point.
        So to repeat a measurement, add an axis such as ``repeat=range(10)``. It may return:

        - a number, or anything that `Estimate.of` takes, in a column named after the function;
        - a dictionary of those, or of equally long arrays, with a column for each key;
        - a table, or a list of dictionaries, for several rows.

        Rates and estimates bring their intervals: see `Estimate.columns`.
        """
        return sweep(measure, axes, self.seed)

    def say(self, text: str) -> None:
        """A paragraph of Markdown that holds numbers from this run."""
        text = _prose(text)
        _show(text, kind="prose", text=text)

    def solution(self, text: str) -> None:
        """The answer to an exercise, folded. Call it in a cell tagged ``solution``."""
        text = _prose(text)
        folded = f"<details><summary>Solution</summary>\n\n{text}\n\n</details>"
        _show(folded, kind="prose", text=text)

    def provenance(self, text: str) -> None:
        """Say which results were recorded rather than computed here. The status page repeats it."""
        text = _prose(text)
        _show(text, kind="provenance", text=text)

    def figure(
        self,
        figure: Figure,
        name: str,
        *,
        caption: str,
        alt: str,
        data: pd.DataFrame | Mapping[str, pd.DataFrame],
    ) -> None:
        """Show a figure, and offer it as PDF and all that it draws, ``data``, as CSV.

        Several tables, given by name, are stacked under a first column ``part``.
        """
        if isinstance(data, Mapping):
            data = pd.concat(data, names=["part"]).reset_index(level="part")
        caption, alt, name = _prose(caption), " ".join(alt.split()), _slug(name)
        width, height = (round(100 * inches) for inches in figure.get_size_inches())
        plots.find_fonts(figure)
        wide, pdf = _encoded(figure, "png"), _encoded(figure, "pdf")
        with plots.stacked(figure):
            narrow = _encoded(figure, "png")
        plt.close(figure)
        files = {"pdf": pdf, "csv": base64.b64encode(to_csv(data).encode()).decode()}
        record = {"kind": "figure", "name": name, "caption": caption, "alt": alt, "width": width}
        metadata = {
            "image/png": {"width": width, "height": height},
            RECORD_KEY: record | files | {"narrow": narrow},
        }
        display({"image/png": wide, "text/plain": alt}, raw=True, metadata=metadata)
        _show(caption, kind="repeat")
        links = " · ".join(
            f'<a download="{name}.{kind}" href="data:{media};base64,{files[kind]}">{title}</a>'
            for kind, media, title in _DOWNLOADS
        )
        display({"text/html": links}, raw=True, metadata={RECORD_KEY: {"kind": "repeat"}})

    def table(self, frame: pd.DataFrame, caption: str = "", number_format: str = ".3g") -> None:
        """Show a table without its index. Its cells are plain text; a missing one is a dash."""
        cells = frame.astype(object).map(lambda value: _cell(value, number_format))
        with pd.option_context("display.max_colwidth", None):
            html = cells.to_html(index=False, border=0, classes="table", justify="left")
        record = {"kind": "table", "html": html, "caption": _prose(caption)}
        shown = {"text/html": html, "text/plain": cells.to_string(index=False)}
        display(shown, raw=True, metadata={RECORD_KEY: record})
        _show(record["caption"], kind="repeat")

    def claim(
        self,
        name: str,
        reference: str,
        statement: str,
        *,
        check: Check | None,
        evidence: str,
        correction: tuple[str, Check] | None = None,
        control: tuple[str, Check] | None = None,
        slip: bool = False,
    ) -> None:
        """State a claim. Its verdict is computed from ``check``, or is "not tested" for ``None``.

        :param evidence: what was run, and the sample size. The check adds what it found.
        :param correction: a mended statement with its own check, used if ``check`` fails.
        :param control: a wrong model or formula, as in ``"a bound without ψ"``, put through the
            same check. If that passes too, the claim is inconclusive.
        :param slip: it is about a slip of the pen, which the tally leaves out.
        """
        mended, mended_check = correction or (None, None)
        wrong, control_check = control if control and check is not None else (None, None)
        verdict = judge(check, mended_check, control_check)
        reasons = check.why if check is not None else ""
        if check is not None and check.passed is False and mended_check is not None:
            stated = f"As stated, {check.reading}, which fails." if check.reading else check.why
            reasons = f"{stated} As mended: {mended_check.why}"
        claim = Claim(
            _slug(name),
            reference,
            _prose(statement),
            _prose(evidence),
            verdict.value,
            _prose(mended) if mended and verdict == Verdict.CORRECTED else None,
            reasons or None,
            wrong and _prose(wrong),
            None if control_check is None else control_check.passed,
            slip,
            None if control_check is None else control_check.reading,
        )
        text = f"**{reference}: {claim.verdict}.** {claim.statement}\n\n{claim.details()}"
        _show("> " + text.replace("\n", "\n> "), kind="claim", claim=asdict(claim))


def _show(markdown: str, **record: Any) -> None:
    shown = {"text/markdown": markdown, "text/plain": markdown}
    display(shown, raw=True, metadata={RECORD_KEY: record})


def _prose(text: str) -> str:
    outside_code = re.sub(r"(`+).*?\1", "", text, flags=re.DOTALL)
    if blank := re.search(r"\bnan\b|np\.\w+\(|tensor\(|[\a\b\f\r\v]", outside_code):
        raise InputError(f"This text holds {blank[0]!r}, which is no use to a reader: {text!r}")
    return cleandoc(text)


def _slug(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise InputError(f"The name {name!r} must be lower-case words joined by hyphens.")
    return name


def _cell(value: Any, number_format: str) -> str:
    if pd.isna(value) is True:
        return "–"
    if isinstance(value, str | int | list | tuple):
        return str(value)
    return (format_number if isinstance(value, float) else format)(value, number_format)


def _encoded(figure: Figure, kind: str) -> str:
    content = io.BytesIO()
    undated = {"png": {"Software": None}, "pdf": {"CreationDate": None}}[kind]
    figure.savefig(content, format=kind, dpi=_DPI, metadata=undated)
    return base64.b64encode(content.getvalue()).decode()
