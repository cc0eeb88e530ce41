"""Name the models of the paper profile that cannot be fetched, before hours of other work."""

import sys

from isotropy_icl.errors import InputError
from isotropy_icl.experiments import NAMES, get_experiment
from isotropy_icl.experiments.availability import without_absent_models
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store

for name in NAMES:
    try:
        _, absent = without_absent_models(Plan.of(get_experiment(name), "paper", {}, Store.at()))
    except InputError as error:
        sys.exit(f"No model of {name} can be fetched.\n{error}")
    for model in absent:
        print(f"::warning::{model} cannot be fetched, so {name} goes on without it.")
