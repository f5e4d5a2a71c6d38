"""Makes one self-contained file of a template, its styles and its scripts.

Other programs choose the names on a page, so three things keep a name from being more than text:
templates escape what they print, scripts set text and never markup, and the page's policy runs no
script but ours and allows no request.
"""

import base64
import hashlib
import importlib.resources
import re
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from profiling_daemon.escapes import printable

_PACKAGE = "profiling_daemon.exports.page"


def fill(template: str, styles: Sequence[str], scripts: Sequence[str], **values: object) -> str:
    """Renders a template that extends `base.html`. Styles and scripts are names in `assets/`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["breakable"] = _breakable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    script = _joined(["dom.js", *scripts])
    return environment.get_template(template).render(
        style=_joined(["base.css", *styles]), script=script, policy=_policy(script), **values
    )


def _as_text(value: object) -> object:
    """Shows control and direction characters as escapes, as the terminal does."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value) if is_text else value


def _breakable(name: str) -> Markup:
    """Lets a long name wrap between its parts, as `breakable` in dom.js does."""
    return Markup("<wbr>").join(
        re.split(r"(?<=[./])(?=\D)|(?<=[a-z]{4})(?=[A-Z])", printable(name))
    )


def _joined(names: Sequence[str]) -> Markup:
    assets = importlib.resources.files(_PACKAGE) / "assets"
    return Markup("\n".join((assets / name).read_text(encoding="utf-8") for name in names))


def _policy(script: str) -> str:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    directives = [
        "default-src 'none'",
        "base-uri 'none'",
        "form-action 'none'",
        "style-src 'unsafe-inline'",
        f"script-src 'sha256-{digest}'",
    ]
    return "; ".join(directives)
