"""A picture of one diagnosis."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from isotropy_icl.diagnosis.table import Diagnosis


def draw(found: Diagnosis, title: str) -> Figure:
    figure = Figure(figsize=(8, 3.4), dpi=180, layout="constrained")
    errors, spectrum = figure.subplots(1, 2, width_ratios=[3, 2])
    places = np.arange(len(found))
    reach = abs(found[["low", "high"]].to_numpy().T - found["measured"].to_numpy())
    errors.bar(places - 0.27, found["measured"], 0.27, yerr=reach, label="measured, 95% interval")
    errors.bar(places, found["predicted"], 0.27, label="predicted")
    errors.bar(places + 0.27, found["isotropic"], 0.27, label="isotropic")
    errors.set(xticks=places, xticklabels=found["rule"], ylabel="error rate")
    figure.legend(loc="outside lower left", ncols=3, frameon=False)
    spectrum.plot(np.arange(len(found.spectrum)) + 1, found.spectrum, ".-", clip_on=False)
    spectrum.set(xlabel=f"index (stable rank {found.stable_rank:.2f})", ylim=(0, None))
    spectrum.set(ylabel="singular value of the centres")
    spectrum.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (errors, spectrum):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize="medium", wrap=True)
    return figure
