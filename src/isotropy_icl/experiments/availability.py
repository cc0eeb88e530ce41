"""Leaving out the pretrained models that cannot be fetched, so that the others still run."""

import sys
from dataclasses import replace
from typing import Any

from isotropy_icl.errors import InputError
from isotropy_icl.runs.plan import Plan


def without_absent_models(plan: Plan[Any, Any]) -> tuple[Plan[Any, Any], list[str]]:
    """The plan less the missing units of such models, and their names. Says why on stderr."""
    needing = {key: unit.model for key, unit in plan.missing().items() if hasattr(unit, "model")}
    if not (needing and hasattr(plan.settings, "models")):
        return plan, []
    from isotropy_icl.language import pretrained

    reasons = {}
    for model in dict.fromkeys(needing.values()):
        try:
            pretrained.load_config(model)
            pretrained.load_tokenizer(model)
        except InputError as error:
            reasons[model] = str(error)
    units = {key: unit for key, unit in plan.units.items() if needing.get(key) not in reasons}
    if not units:
        raise InputError("\n".join(reasons.values()))
    for model, reason in reasons.items():
        print(f"Skipping {model}. {reason}", file=sys.stderr)
    return replace(plan, units=units), list(reasons)
