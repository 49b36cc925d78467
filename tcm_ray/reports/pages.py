"""Self-contained HTML pages of tables, charts and pictures. Whatever goes in stays text."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from tcm_ray.io import storage

METRIC_TITLES = {
    "fid": "FID",
    "fd_inception": "Fréchet distance in Inception with non-standard weights",
    "fd_dinov2": "FD-DINOv2",
    "fd_resnet": "Fréchet distance in ResNet-18",
    "fd_random": "Fréchet distance in random features",
}


@dataclass(frozen=True)
class Figure:
    """A picture with its caption."""

    caption: str
    content: bytes
    kind: str = "png"

    @property
    def address(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Section:
    """One part of a page."""

    title: str
    text: str = ""
    table: Sequence[dict[str, Any]] = ()
    figures: Sequence[Figure] = ()


def chart(caption: str, x_label: str, y_label: str, draw: Callable[[Any], None], log: str = "y") -> Figure:
    """An SVG of what `draw` plots. The axes named in `log` are logarithmic where their range is wide."""
    from matplotlib import figure, ticker

    sheet = figure.Figure(figsize=(4.4, 3.1))
    sheet.subplots_adjust(left=0.18, right=0.97, bottom=0.16, top=0.96)
    axes = sheet.subplots()
    draw(axes)
    axes.set(xlabel=x_label, ylabel=y_label)
    for name, axis, (low, high) in (
        ("x", axes.xaxis, axes.dataLim.intervalx),
        ("y", axes.yaxis, axes.dataLim.intervaly),
    ):
        if name in log and 0 < 5 * low < high:  # a narrow range reads better on a linear scale
            axes.set(**{f"{name}scale": "log"})
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8, framealpha=0.7)
    file = io.BytesIO()
    sheet.savefig(file, format="svg")
    return Figure(caption, file.getvalue(), "svg+xml")


def write_page(location: str, title: str, sections: Sequence[Section]) -> None:
    """Writes the sections as one HTML file."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("tcm_ray.reports", "."), autoescape=True)
    page = templates.get_template("page.html").render(title=title, sections=sections)
    storage.write(location, page.encode(errors="replace"))
