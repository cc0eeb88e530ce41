"""The examples on a page of the manual."""

import re
import shlex

from isotropy_icl._project import shipped_root

MANUAL = shipped_root() / "book/manual"


def blocks(page, language):
    """The page's fenced blocks of this language, in order."""
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, flags=re.M | re.S)


def commands(page):
    """Each shell command as a list of words, without its comment or its redirection to a file."""
    script = "".join(blocks(page, "bash"))
    lines = script.replace("\\\n", " ").splitlines()  # a backslash continues a line
    return [shlex.split(line.split(" > ")[0], comments=True) for line in lines if line]
