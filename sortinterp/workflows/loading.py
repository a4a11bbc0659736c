"""Opening a model file of any kind."""

from typing import Any

from sortinterp.files import PathLike
from sortinterp.models.agent import Agent
from sortinterp.models.protocol import AdaptedModel
from sortinterp.models.storage import damage_reported, read_model_file

_KINDS: dict[str, type[AdaptedModel]] = {cls.kind: cls for cls in (Agent,)}


def load(source: PathLike) -> Any:
    """Open a model that `save` wrote. Loading never runs code from the file.

    Example:
        >>> si.load(si.reference_agent(length=4).save("agent.safetensors"))
        Agent(length=4, d_model=5)
    """
    content = read_model_file(source)
    kind = str(content.header.get("kind"))
    if kind not in _KINDS:
        raise ValueError(f"{source} holds a kind of model, {kind!r}, that this version lacks. Upgrade sortinterp.")
    with damage_reported(source):
        return _KINDS[kind].from_file(content)
