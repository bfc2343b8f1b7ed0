"""One HTML file that holds its data, its script and the plotting library."""

from collections.abc import Sequence

import jinja2
from plotly.offline import get_plotlyjs

from moe_autotune import __version__
from moe_autotune.formats.text import plain


def render(names: Sequence[str], layers: Sequence[object], curves: Sequence[object]) -> str:
    """Returns the page. `names` are the files that the layer groups and the curves come from."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"), autoescape=True
    )
    return templates.get_template("report.html").render(
        data=plain({"layers": layers, "curves": curves}),
        files=names,
        version=__version__,
        plotly=get_plotlyjs(),
    )
