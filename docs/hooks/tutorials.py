"""MkDocs hook: execute the notebooks in `tutorials/`, and make each a Markdown page with its outputs.

With SORTINTERP_DOCS_REUSE=1, a notebook whose code is unchanged keeps the outputs of the last build.
"""

import base64
import html
import itertools
import logging
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from traitlets.config import Config

from sortinterp.progress import PROGRESS_METADATA
from sortinterp.result import CARD_STYLE, html_table
from sortinterp.views.core.view import SCRIPT_URL_VARIABLE

ROOT = Path(__file__).resolve().parents[2]
EXECUTED = ROOT / "build" / "tutorials"
# Two notebooks run at a time, so each keeps to one thread.
KERNEL_ENVIRONMENT = {SCRIPT_URL_VARIABLE: "../assets/views", "OMP_NUM_THREADS": "1"}

TEXT_BLOCK = re.compile(r"^```text\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RESULT_TABLE = re.compile(r"(^  (?=\S).*\S  +\S.*\n(?:  .*\n)+)", re.MULTILINE)  # as a `Result` prints one
COLUMN_NAME = re.compile(r"\S+( \S+)*")
LAID_OUT = re.compile(r"\S  +\S|^ ")  # a line of any other table, or of indented code
FILLED_LINE = re.compile(r"(?<=.{80})\n  (?=\S)")  # where a result broke a long sentence

log = logging.getLogger("mkdocs.hooks.tutorials")


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "assets/cards.css", content=CARD_STYLE))
    sources = sorted((ROOT / "tutorials").glob("*.ipynb"))
    with ThreadPoolExecutor(2) as pool:
        for source, notebook in zip(sources, pool.map(executed, sources), strict=True):
            files.append(File.generated(config, f"tutorials/{source.stem}.md", content=page(notebook, source)))


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def executed(source: Path) -> NotebookNode:
    """The notebook with its outputs, from a run in an empty folder."""
    notebook, kept = nbformat.read(source, 4), EXECUTED / source.name
    if os.environ.get("SORTINTERP_DOCS_REUSE") == "1" and kept.exists():
        cells, earlier = code_cells(notebook), code_cells(nbformat.read(kept, 4))
        if [cell.source for cell in cells] == [cell.source for cell in earlier]:
            for cell, before in zip(cells, earlier, strict=True):
                cell.outputs = before.outputs
            return notebook

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        sockets = Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})  # and no open ports
        client = NotebookClient(notebook, config=sockets, timeout=600, startup_timeout=300, coalesce_streams=True)
        try:
            client.execute(cwd=folder, env=os.environ | KERNEL_ENVIRONMENT)
        except CellExecutionError as error:
            raise PluginError(f"{source.name} failed. {error}") from error
    log.info("Executed %s in %.0f s", source.name, time.perf_counter() - start)
    EXECUTED.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, kept)
    return notebook


def page(notebook: NotebookNode, source: Path) -> str:
    parts = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":  # links are written to work in a checkout
            parts.append(re.sub(r"\.ipynb\)", ".md)", cell.source.replace("](../docs/", "](../")))
        else:
            parts.append(f"```python\n{cell.source}\n```")
            parts += [output_html(output) for output in cell.outputs if is_worth_showing(output)]
    parts.insert(1, download_link(source))
    return "\n\n".join(parts)


def download_link(source: Path) -> str:
    """A link that holds the notebook itself: from a page on disk, a browser will not download another file."""
    address = "data:application/x-ipynb+json;base64," + base64.b64encode(source.read_bytes()).decode()
    link = f'<a class="md-button" download="{source.name}" href="{address}">Download this notebook</a>'
    return f"<p data-search-exclude>{link}</p>"


def is_worth_showing(output: NotebookNode) -> bool:
    """All but progress bars, and notices that depend on the machine or name its paths."""
    is_notice = re.search("HookedTransformer is deprecated|Compiling a kernel", output.get("text", ""))
    return not is_notice and output.get("metadata") != PROGRESS_METADATA


def output_html(output: NotebookNode) -> str:
    data = output.get("data", {"text/plain": output.get("text", "")})
    if "text/html" in data:
        content = re.sub(r"<style scoped>.*?</style>", "", data["text/html"], flags=re.DOTALL)  # the site has its own
    else:
        content = printed(data["text/plain"])
    return f'<div class="output" data-search-exclude>\n{content}\n</div>'


def printed(text: str) -> str:
    """Printed text as HTML, in which sentences wrap to the screen and a result's table fits it."""
    parts = RESULT_TABLE.split(text.rstrip() + "\n")  # every second part is a table
    blocks = [table_html(part) if at % 2 else lines_html(part) for at, part in enumerate(parts)]
    return f'<div class="printed">{"".join(blocks)}</div>'


def table_html(text: str) -> str:
    lines = text.splitlines()
    starts = [name.start() for name in COLUMN_NAME.finditer(lines[0])]
    if any(line[start - 2 : start].strip() for line in lines for start in starts):  # the columns do not line up
        return lines_html(text)
    columns = [slice(*ends) for ends in itertools.pairwise([*starts, None])]
    return html_table([[line[column].strip() for column in columns] for line in lines])


def lines_html(text: str) -> str:
    lines = FILLED_LINE.sub(" ", text).splitlines(keepends=True)
    return "".join(
        f'<pre class="{"columns" if is_laid_out else "prose"}">\n{html.escape("".join(group))}</pre>'
        for is_laid_out, group in itertools.groupby(lines, lambda line: bool(LAID_OUT.search(line)))
    )


def on_page_markdown(markdown: str, **_: Any) -> str:
    """A guide's `text` blocks wrap as printed output does."""
    return TEXT_BLOCK.sub(lambda block: f'<div class="output">\n{printed(block[1])}\n</div>', markdown)
