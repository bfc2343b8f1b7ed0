"""One HTML file that holds its data, its script and the plotting library."""

from collections.abc import Sequence

import jinja2
from plotly.offline import get_plotlyjs

from moe_autotune import __version__
from moe_autotune.formats.latency import MOE_OP
from moe_autotune.formats.text import plain
from moe_autotune.policy.observed import PLACES
from moe_autotune.policy.traffic import HALF_LIFE_S
from moe_autotune.records import DAY_S, DEFAULT_BACKEND, INTERPRETER_NOTE, RETENTION_S
from moe_autotune.reporting.labels import date_text


def render(
    names: Sequence[str], layers: Sequence[object], curves: Sequence[object], now: float
) -> str:
    """Returns the page. `names` are the files that the layer groups and the curves come from."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"), autoescape=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    data = {
        "layers": plain(layers),
        "curves": curves,
        "load_places": PLACES,
        "default_backend": DEFAULT_BACKEND,
        "whole_layer": MOE_OP,
        "interpreter_note": INTERPRETER_NOTE,
        "retention_days": RETENTION_S // DAY_S,
        "half_life_days": HALF_LIFE_S // DAY_S,
    }
    return templates.get_template("report.html").render(
        data=data,
        files=names,
        version=__version__,
        date=date_text(now),
        plotly=get_plotlyjs(),
    )
