import numpy as np
import pandas as pd
import pytest

import isotropy_icl as icl
from isotropy_icl.chapter import notebook as module
from isotropy_icl.chapter import plots
from isotropy_icl.stats import Estimate


def namespace(**changes):
    types = {"profile": str, "device": str, "counts": list[int], "n": int}
    values = {"profile": "smoke", "device": "cpu", "counts": "[2, 1]", "n": None}
    return {"__annotations__": types, **values, **changes}


@pytest.fixture
def shown(monkeypatch):
    outputs = []
    monkeypatch.setattr(module, "display", lambda data, **_: outputs.append(data))
    return outputs


def test_parameters_are_converted_and_filled_in_by_profile(shown):
    values = namespace()
    module.Chapter(values, n={"smoke": 3, "recorded": 30})
    assert (values["counts"], values["n"]) == ([2, 1], 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"profile": "smok"}, "'smok'. Did you mean 'smoke'"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"counts": "many"}, "counts.*'many'"),
    ],
)
def test_bad_parameters_are_named(shown, change, message):
    with pytest.raises(icl.InputError, match=message):
        module.Chapter(namespace(**change))


@pytest.mark.parametrize(
    "text", [f"It is {np.nan:.2f}.", f"They are {[np.float64(1)]}.", "$\beta$"]
)
def test_a_blank_or_garbled_number_stops_the_notebook(shown, text):
    with pytest.raises(icl.InputError, match="no use to a reader"):
        module.Chapter(namespace()).say(text)


def test_table_cells_stay_text(shown):
    frame = pd.DataFrame({"<i>": ["<script>", "NA"], "n": [12345, 2], "x": [0.12345, np.nan]})
    module.Chapter(namespace()).table(frame)
    html = shown[1]["text/html"]
    assert "<script>" not in html
    assert all(f">{cell}<" in html for cell in ("&lt;i&gt;", "NA", "12345", "0.123", "–"))


def test_zero_on_a_log_axis_becomes_an_upper_limit():
    _, axes = plots.panels()
    axes.set_yscale("log")
    plots.curve(axes, [1, 2], Estimate.frequency([50, 0], 100))
    curve, limits = axes.lines
    np.testing.assert_array_equal(curve.get_ydata(), [0.5, np.nan])
    np.testing.assert_allclose(limits.get_xydata(), [[2, 1 - 0.025**0.01]])
