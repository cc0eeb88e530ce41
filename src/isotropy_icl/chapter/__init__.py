"""The notebooks' toolkit: parameters, sweeps, figures, tables and claims."""

from isotropy_icl.chapter import plots
from isotropy_icl.chapter.markup import listed, literal, plural
from isotropy_icl.chapter.notebook import Chapter

__all__ = ["Chapter", "listed", "literal", "plots", "plural"]
