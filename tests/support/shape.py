"""The rules for how a chapter is cut into cells."""

import ast
import re
import symtable
from collections import Counter

LONGEST_CELL = 40
WIDEST_VISIBLE_LINE = 88
MEASURING = re.compile(
    r"chapter\.(sweep|seed)\b|\b(error_rate|pairwise_error|sample_tasks|max_margin"
    r"|haar_frames|load_results|diagnose|evaluate|default_rng)\("
)


def shape_faults(cells):
    faults, folded_names, bindings, shared = [], set(), Counter(), set()
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        tags, lines = cell.metadata.get("tags", []), cell.source.splitlines()
        bound, used = _names(cell.source)
        bindings.update(bound)
        shared |= used
        found = []
        if len(lines) > LONGEST_CELL:
            found.append(f"has {len(lines)} lines")
        if folded := {"hide-input", "solution"} & set(tags):
            if not cell.metadata.get("jupyter", {}).get("source_hidden"):
                found.append("does not fold in JupyterLab")
            is_set_up = "Chapter(" in cell.source
            if (
                "solution" not in folded
                and not is_set_up
                and (call := MEASURING.search(cell.source))
            ):
                found.append(f"is folded, but measures with {call[0]}")
            if "chapter.figure(" in cell.source and "chapter.claim(" in cell.source:
                found.append("both draws and judges")
            folded_names |= set() if is_set_up else bound
        else:
            if needed := sorted(used & folded_names):
                found.append(f"needs {needed} from a folded cell")
            if "parameters" not in tags and max(map(len, lines)) > WIDEST_VISIBLE_LINE:
                found.append(f"has a line wider than {WIDEST_VISIBLE_LINE}")
            if re.search(r"chapter\.(figure|claim|say)\(", cell.source):
                found.append("draws, judges or narrates in the open")
            folded_names -= bound
        faults += [f"The cell that begins `{lines[0]}` {fault}." for fault in found]

    # Or a cell that is run again would see what a later one left.
    faults += [f"Two cells set {name}." for name in sorted(shared) if bindings[name] > 1]

    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    n_exercises = len(re.findall(r"\*\*Exercise \d+", prose))
    n_solutions = sum("solution" in cell.metadata.get("tags", []) for cell in cells)
    if not 0 < n_exercises == n_solutions:
        faults.append(f"There are {n_exercises} exercises and {n_solutions} solutions.")
    return faults


def _names(source):
    """The global names that a cell binds, and those that it reads before binding them."""
    bound, used = set(), set()
    for statement in ast.parse(source).body:
        table = symtable.symtable(ast.unparse(statement), "cell", "exec")
        symbols = table.get_symbols()
        binds = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
        own = set() if isinstance(statement, ast.Assign | ast.AugAssign) else binds
        used |= _global_reads(table) - bound - own - _comprehension_names(statement)
        bound |= binds - _comprehension_names(statement)
    return bound, used


def _global_reads(table):
    reads = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return reads.union(*map(_global_reads, table.get_children()))


def _comprehension_names(statement):
    """From Python 3.12 on, these count among the names of the scope around them."""
    loops = [node.target for node in ast.walk(statement) if isinstance(node, ast.comprehension)]
    return {name.id for loop in loops for name in ast.walk(loop) if isinstance(name, ast.Name)}
