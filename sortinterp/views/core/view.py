"""What all views share: they show in a notebook, and save as a page that needs no network."""

import functools
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from sortinterp.files import PathLike, as_path, write_atomically
from sortinterp.views.core.scripts import packed_script, script, script_name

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
    environment.globals["script"] = script
    return environment


def render(template: str, **context: Any) -> str:
    """Fill one of the templates. Every value is escaped."""
    return _templates().get_template(template).render(**context)


def page_path(path: PathLike) -> Path:
    """`path`, unless its name promises something other than a web page."""
    file = as_path(path)
    if file.suffix.lower() in {".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf", ".safetensors", ".csv", ".json"}:
        raise ValueError(
            f"save writes a web page, but {file.name} is not the name of one. End the name in .html. "
            "For an image of a figure, use its camera button or its write_image method."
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

    def _repr_html_(self) -> str:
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
