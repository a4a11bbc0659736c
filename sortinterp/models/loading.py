"""Opening the file of an agent or a sorter."""

from collections.abc import Iterable
from typing import Any

from sortinterp.files import PathLike
from sortinterp.models.agent import Agent
from sortinterp.models.protocol import AdaptedModel
from sortinterp.models.sorter import Sorter
from sortinterp.models.storage import damage_reported, read_model_file


def open_model(path: PathLike, more_kinds: Iterable[type[AdaptedModel]] = (), task: Any = None) -> Any:
    """The agent or sorter in a file, or the model of one of `more_kinds`."""
    content = read_model_file(path)
    classes: list[type[AdaptedModel]] = [Agent, Sorter, *more_kinds]
    kinds = {each.kind: each for each in classes}
    if (kind := str(content.header.get("kind"))) not in kinds:
        raise ValueError(f"{path} holds a kind of model, {kind!r}, that this version lacks. Upgrade sortinterp.")
    with damage_reported(path):
        model: Any = kinds[kind].from_file(content)
        if (source := content.header.get("source")) and source["kind"] in kinds:
            model.source = kinds[source["kind"]].from_file(content._replace(header=source))
            model.source.network = model.network
    if task is not None:
        model.restore_task(task)
    return model
