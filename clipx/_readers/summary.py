"""The one-screen report, as text and as HTML."""

import dataclasses
import html
import textwrap

from clipx._base.types import PyTree
from clipx._readers.diagnosis import examine
from clipx._readers.fetch import fetch_one
from clipx._readers.history import require_records
from clipx._readers.rows import Namer


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A report that prints as text and shows as a table in a notebook. Its wording may change.

    Attributes:
      facts: Pairs of a label and what the records show.
      advice: What follows from them.
    """

    facts: tuple[tuple[str, str], ...]
    advice: tuple[str, ...]

    def __repr__(self) -> str:
        width = max((len(label) for label, _ in self.facts), default=0) + 2
        lines = [
            label.ljust(width) + text.replace("\n", "\n" + " " * width)
            for label, text in self.facts
        ]
        wrapper = textwrap.TextWrapper(
            96, "- ", "  ", break_long_words=False, break_on_hyphens=False
        )
        advice = ["", "Advice", *map(wrapper.fill, self.advice)] if self.advice else []
        return "\n".join(lines + advice)

    def _repr_html_(self) -> str:
        style = 'style="text-align:left;vertical-align:top"'
        rows = [
            f"<tr><th {style}>{_plain(label)}</th><td {style}>{_plain(text)}</td></tr>"
            for label, text in (*self.facts, *(("Advice", text) for text in self.advice))
        ]
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def summary(state: PyTree, params: PyTree = None) -> Summary:
    """What the gradients did, and what to change. One transfer.

    With `params`, leaves have their names. Percentiles, growth and a better limit need a history.

    >>> tx = clipx.guard(optax.sgd(0.1), history=100)
    >>> params = {"w": jnp.zeros(2)}
    >>> _, state = tx.update({"w": jnp.array([3.0, 4.0])}, tx.init(params))
    >>> print(clipx.summary(state, params))
    Steps                  1 (history: 0 to 0)
    Skipped [finite]       0 of 1 steps (0.0%)
    Clipped [clip]         1 of 1 steps (100.0%)
    Norm                   p10 5, median 5, p90 5, p99 5, max 5 at step 0
    Share of squared norm  100.0% 'w'
    """
    require_records(state)
    run = fetch_one(state, "summary", history=True, inspect=True, params=params)
    findings = examine(run, Namer(params))
    return Summary(tuple(findings.facts), tuple(findings.advice))


def _plain(text: str) -> str:
    # MathJax pairs dollar signs only within one element.
    return html.escape(text).replace("$", "<span>&#36;</span>").replace("\n", "<br>")
