"""`View`, which shows in a notebook and saves as a page, and the scripts that draw it with no network."""

import base64
import functools
import gzip
import importlib.util
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from sortinterp.files import PathLike, as_path, writable_folder, write_atomically
from sortinterp.result import CARD_STYLE


def _ours(*names: str) -> list[tuple[str, str]]:
    return [("sortinterp", f"views/core/static/{name}") for name in names]


# The files of each kind of view, as (package, path). Together they define `draw(element, data)`.
_FILES = {
    "plotly": [("plotly", "package_data/plotly.min.js"), *_ours("scheme.js", "figure.js")],
    "circuitsvis": [("circuitsvis", "dist/cdn/iife.js"), *_ours("scheme.js", "attention.js")],
    "explorer": _ours("explorer.css", "explorer-model.js", "explorer-panel.js", "explorer.js"),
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


# While this is set, notebook outputs load their script from that folder's address in place of carrying it.
SCRIPT_URL_VARIABLE = "SORTINTERP_SCRIPT_URL"


class Drawing(NamedTuple):
    """All that a page needs to show one view: which script draws it, and from what JSON data."""

    kind: str
    title: str
    data: dict[str, Any]


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sortinterp.views.core"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals.update(script=script, card_style=CARD_STYLE)
    return environment


def render(template: str, **context: Any) -> str:
    """Fill one of the templates. Every value is escaped."""
    return _templates().get_template(template).render(**context)


def page_path(path: PathLike) -> Path:
    """`path`, unless its name promises something other than a web page."""
    file = as_path(path)
    if file.suffix.lower() in {".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf", ".safetensors", ".csv", ".json"}:
        raise ValueError(
            f"this is saved as a web page, but {file.name} is not the name of one. End the name in .html. "
            "A figure, such as that of attention_matrix, also saves as .pdf, .svg or .png."
        )
    return file


class View:
    """A picture that shows in a notebook and saves as a page, both with no network.

    Example:
        >>> view = si.views.attention(si.reference_agent(length=4), [3, 1, 2, 4])
        >>> view.save("attention.html").name
        'attention.html'
    """

    def _drawing(self) -> Drawing:
        raise NotImplementedError

    def html(self) -> str:
        """A whole page that holds the view and its script."""
        return render("view.html", drawing=self._drawing())

    def save(self, path: PathLike) -> Path:
        """Write `html()` to a file, and return its path."""
        page_path(path)
        return write_atomically(path, self.html())

    def _repr_html_(self) -> str | None:
        # Each output carries its own script: Colab isolates outputs, and anywhere an earlier one may be cleared.
        drawing, folder = self._drawing(), os.environ.get(SCRIPT_URL_VARIABLE)
        url = f"{folder.rstrip('/')}/{script_name(drawing.kind)}" if folder else None
        packed = None if url else packed_script(drawing.kind)
        return render("output.html", drawing=drawing, name=uuid.uuid4().hex, url=url, packed=packed)

    def __repr__(self) -> str:
        return f"<View {self._drawing().title!r}: show it in a notebook, or call .save('view.html')>"


class FixedView(View):
    """A view whose data does not change once it is made."""

    def __init__(self, drawing: Drawing) -> None:
        self._fixed = drawing

    def _drawing(self) -> Drawing:
        return self._fixed
