"""Pairs of a label and a text, as aligned lines and as an HTML table. User text stays text."""

import html
import textwrap
from collections.abc import Sequence


def as_lines(rows: Sequence[tuple[str, str]], width: int = 100) -> list[str]:
    indent = max((len(label) for label, _ in rows), default=0) + 2
    room = max(width - indent, 40)
    wrapper = textwrap.TextWrapper(room, "", "  ", break_long_words=False, break_on_hyphens=False)
    lines = []
    for label, text in rows:
        parts = [part for line in text.split("\n") for part in wrapper.wrap(line)]
        lines += [(label if i == 0 else "").ljust(indent) + part for i, part in enumerate(parts)]
    return lines


def as_table(rows: Sequence[tuple[str, str]]) -> str:
    style = 'style="text-align:left;vertical-align:top"'
    cells = [f"<tr><th {style}>{_plain(a)}</th><td {style}>{_plain(b)}</td></tr>" for a, b in rows]
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(cells)}</table>'


def _plain(text: str) -> str:
    # MathJax pairs dollar signs only within one element.
    return html.escape(text).replace("$", "<span>&#36;</span>").replace("\n", "<br>")


def quoted(name: str, width: int = 120) -> str:
    """A name of readable length. Quoting keeps a newline in it from starting a line."""
    return repr(name if len(name) <= width else f"{name[: width // 3]}...{name[-width // 2 :]}")


def listing(names: list[str], most: int = 5) -> str:
    """A readable number of names."""
    shown = ", ".join(map(quoted, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
