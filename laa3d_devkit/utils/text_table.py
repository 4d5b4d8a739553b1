"""Format tables as text, HTML, Markdown or LaTeX. Cell text is escaped in every format."""

from __future__ import annotations

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from laa3d_devkit.utils.text import format_json

_COLUMN_GAP = "  "
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$"}
)
_LATEX_CITATION = re.compile(r"(~?\\(?:auto|paren|text)?cite[a-z]*\{[\w\s,:./+-]+\})")


@dataclass(frozen=True, repr=False)
class TextTable:
    """A small table that displays as aligned text in a terminal and as HTML in a notebook."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    notes: Sequence[str] = ()
    column_groups: Sequence[str] = ()
    """The group name above each column, or empty for a single header row."""
    bold_cells: Collection[tuple[int, int]] = ()
    """(row index, column index) pairs."""
    has_formatted_numbers: bool = False
    """Right-align every column but the first, although its cells are strings."""

    def __repr__(self) -> str:
        cells, alignments = self._format_cells(), self._get_alignments()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        group_headers = []
        for name, start, stop in self._get_group_spans():
            span_width = sum(widths[start:stop]) + len(_COLUMN_GAP) * (stop - start - 1)
            widths[start] += max(len(name) - span_width, 0)
            group_headers.append(f"{name} ".ljust(span_width, "-") if name else " " * span_width)
        lines = [_COLUMN_GAP.join(group_headers).rstrip()] if group_headers else []
        for row in cells:
            padded_cells = [
                cell.rjust(width) if alignment == "right" else cell.ljust(width)
                for cell, width, alignment in zip(row, widths, alignments, strict=True)
            ]
            lines.append(_COLUMN_GAP.join(padded_cells).rstrip())
        return "\n\n".join(part for part in (self.title, "\n".join(lines), "\n".join(self.notes)) if part)

    def _repr_html_(self) -> str:
        alignments = self._get_alignments()
        header, *rows = (
            "".join(
                _format_html_cell(
                    "td" if row >= 0 else "th", cell, alignments[column], bold=(row, column) in self.bold_cells
                )
                for column, cell in enumerate(cells)
            )
            for row, cells in enumerate(self._format_cells(), -1)
        )
        group_header = "".join(
            _format_html_cell("th", name, "center", span=stop - start) for name, start, stop in self._get_group_spans()
        )
        head = "".join(f"<tr>{row}</tr>" for row in (group_header, header) if row)
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        title = f"<p><b>{html.escape(self.title)}</b></p>" if self.title else ""
        notes = f"<p>{'<br>'.join(map(html.escape, self.notes))}</p>" if self.notes else ""
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        # Without these classes, a notebook typesets the text between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{title}{table}{notes}</div>'

    def to_markdown(self) -> str:
        """Format as a GitHub table. It has one header row, so each header is prefixed with its column group."""
        groups = self.column_groups or [""] * len(self.header)
        header = [_escape_markdown(f"{group} {name}") for group, name in zip(groups, self.header, strict=True)]
        rule = ["---:" if alignment == "right" else "---" for alignment in self._get_alignments()]
        rows = [[_escape_markdown(cell) for cell in row] for row in self._format_cells()[1:]]
        for row, column in self.bold_cells:
            rows[row][column] = f"**{rows[row][column]}**"
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
        return "\n\n".join([f"**{_escape_markdown(self.title)}**", table, " ".join(map(_escape_markdown, self.notes))])

    def to_latex(self, *, keep_citations: bool = False) -> str:
        r"""Format as a booktabs `tabular`. The title and the notes become comments, for use in the caption.

        With `keep_citations`, commands such as `~\cite{key}` and `\citep{a,b}` are not escaped.
        """
        header, *rows = ([_escape_latex(cell, keep_citations) for cell in row] for row in self._format_cells())
        for row, column in self.bold_cells:
            rows[row][column] = rf"\textbf{{{rows[row][column]}}}"
        column_spec = "".join(alignment[0] for alignment in self._get_alignments())
        lines = [f"% {collapse_whitespace(line)}" for line in (self.title, *self.notes)]
        lines += [rf"\begin{{tabular}}{{{column_spec}}}", r"\toprule"]
        if spans := self._get_group_spans():
            groups = [rf"\multicolumn{{{stop - start}}}{{c}}{{{_escape_latex(name)}}}" for name, start, stop in spans]
            lines.append(_join_latex_row(groups))
            lines.append(" ".join(rf"\cmidrule(lr){{{start + 1}-{stop}}}" for name, start, stop in spans if name))
        lines += [_join_latex_row(header), r"\midrule", *map(_join_latex_row, rows), r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines)

    def _format_cells(self) -> list[list[str]]:
        return [list(self.header), *([_format_cell(value) for value in row] for row in self.rows)]

    def _get_alignments(self) -> list[str]:
        columns = range(len(self.header))
        if self.has_formatted_numbers:
            return ["right" if column else "left" for column in columns]
        return ["left" if any(isinstance(row[column], str) for row in self.rows) else "right" for column in columns]

    def _get_group_spans(self) -> list[tuple[str, int, int]]:
        """Return the name, start column and stop column of each column group."""
        spans, start = [], 0
        for name, columns in groupby(self.column_groups):
            stop = start + len(list(columns))
            spans.append((name, start, stop))
            start = stop
        return spans


class TabularResult(ABC):
    """Base class of results that display as tables and serialize to JSON."""

    @abstractmethod
    def _build_tables(self) -> list[TextTable]:
        """Build the tables to display."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return all values as built-in types, with None for missing values."""

    def to_json(self) -> str:
        """Return `to_dict()` as strict JSON."""
        return format_json(self.to_dict())

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._build_tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self._build_tables())


def nan_to_none(number: float) -> float | None:
    """Return `number` as a float, or None if it is NaN, which JSON cannot represent."""
    return float(number) if number == number else None


def collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace in `text`, including line breaks, with one space."""
    return " ".join(text.split())


def _format_cell(value: object) -> str:
    if value is None or value != value:
        return "-"
    if isinstance(value, float):
        return f"{round(value, 2) + 0.0:.2f}"  # adding 0.0 converts -0.0 to 0.0
    return f"{value:,}" if type(value) is int else str(value)


def _format_html_cell(tag: str, text: str, alignment: str, *, bold: bool = False, span: int = 1) -> str:
    style = f"text-align:{alignment}"
    if tag == "td" and len(text) < 60:  # a token must not wrap at its hyphen, but headers and long lists should wrap
        style += ";white-space:nowrap"
    if bold:
        style += ";font-weight:bold"
    colspan = f' colspan="{span}"' if span > 1 else ""
    return f'<{tag}{colspan} style="{style}">{html.escape(text)}</{tag}>'


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", collapse_whitespace(text))


def _escape_latex(text: str, keep_citations: bool = False) -> str:
    parts = _LATEX_CITATION.split(collapse_whitespace(text)) if keep_citations else [collapse_whitespace(text)]
    return "".join(part if index % 2 else part.translate(_LATEX_ESCAPES) for index, part in enumerate(parts))


def _join_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
