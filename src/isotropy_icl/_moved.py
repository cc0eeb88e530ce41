"""Import paths of earlier releases, which the notebooks that people copied still use."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Each old module, and the modules that hold its names today.
MOVED = {
    "experiments.linear": ["experiments.linear.experiment"],
    "experiments.llm": ["experiments.llm.experiment"],
    "experiments.llm_design": ["experiments.llm.settings"],
    "experiments.llm_tables": ["experiments.llm.tables"],
    "experiments.transformer": ["experiments.transformer.experiment"],
    "experiments.transformer_checkpoints": ["experiments.transformer.checkpoints"],
    "experiments.transformer_measures": ["experiments.transformer.measures"],
    "experiments.transformer_protocol": ["experiments.training.protocol"],
    "experiments.transformer_settings": ["experiments.training.settings"],
    "plots": ["chapter.plots"],
    "site.chapter": ["chapter.notebook"],
    "site.claims": ["chapter.claims"],
    "site.markup": ["chapter.markup"],
    "theory.evidence": ["stats"],
    "theory.intervals": ["stats"],
}

_PREFIX = "isotropy_icl."


def moved_name(module: str, name: str) -> Any:
    """What ``name`` meant in the old ``module``."""
    homes = (import_module(_PREFIX + home) for home in MOVED[module.removeprefix(_PREFIX)])
    if name == "__all__":
        return [found for home in homes for found in vars(home) if not found.startswith("_")]
    for home in [] if name.startswith("__") else homes:
        if hasattr(home, name):
            return getattr(home, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def moved_names(package: str) -> Callable[[str], Any]:
    """The ``__getattr__`` of an old module that has become a folder."""

    def find(name: str) -> Any:
        # `from folder import file` asks for the attribute first.
        if find_spec(f"{package}.{name}"):
            raise AttributeError(name)
        return moved_name(package, name)

    return find


class _Finder(MetaPathFinder, Loader):
    """Stands in for the old modules that are gone."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX) not in MOVED:
            return None
        found = PathFinder.find_spec(name, path)
        # A folder with no code is what a checkout's `__pycache__` leaves behind.
        return found if found and found.origin else ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(moved_name, module.__name__)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
