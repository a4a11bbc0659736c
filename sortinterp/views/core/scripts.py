"""The JavaScript that draws each kind of view, read from the installed packages and never from a network."""

import base64
import functools
import gzip
import importlib.util
import json
import re
from pathlib import Path

from sortinterp.files import PathLike, writable_folder, write_atomically

# The files of each kind of view, as (package, path). Together they define `draw(element, data)`.
_FILES = {
    "plotly": [("plotly", "package_data/plotly.min.js"), ("sortinterp", "views/core/static/figure.js")],
    "circuitsvis": [("circuitsvis", "dist/cdn/iife.js"), ("sortinterp", "views/core/static/attention.js")],
    "explorer": [
        ("sortinterp", f"views/core/static/{name}")
        for name in ("explorer.css", "explorer-model.js", "explorer-panel.js", "explorer.js")
    ],
}


def _read(package: str, path: str) -> str:
    """A file of a package, found without importing it: importing CircuitsVis imports torch."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"this view needs the package {package}. Install it with: pip install {package}")
    text = (Path(spec.origin).parent / path).read_text(encoding="utf-8")
    return f"const STYLES = {json.dumps(text)};" if path.endswith(".css") else text


@functools.cache
def script(kind: str) -> str:
    """A script that sets `sortinterpViews[kind]` to the function that draws such views. It is safe to inline."""
    source = "\n;\n".join(_read(package, path) for package, path in _FILES[kind])
    source = re.sub(r"^//# sourceMappingURL=.*$", "", source, flags=re.MULTILINE)
    source = re.sub("</(script)", r"<\\/\1", source, flags=re.IGNORECASE)
    # The three parameters hide a notebook's module loader, which libraries would otherwise register with.
    return f"((define, module, exports) => {{\n{source}\n(window.sortinterpViews ??= {{}}).{kind} = draw;\n}})();\n"


@functools.cache
def packed_script(kind: str) -> str:
    """`script(kind)` as gzip in base64, at about 40% of the size, for notebooks."""
    return base64.b64encode(gzip.compress(script(kind).encode(), compresslevel=6, mtime=0)).decode()


def script_name(kind: str) -> str:
    return f"sortinterp-{kind}.js"


def write_scripts(folder: PathLike) -> list[Path]:
    """Write every kind's script into `folder`, for a site that sets `SORTINTERP_SCRIPT_URL` to its address."""
    target = writable_folder(folder)
    return [write_atomically(target / script_name(kind), script(kind)) for kind in _FILES]
