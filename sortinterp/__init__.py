"""Train, probe and prove small transformers that sort.

The public names are listed in `__init__.pyi`. Each is imported when it is first used.
"""

from sortinterp import interrupts as _interrupts  # noqa: F401 (first, since the other imports take a while)

# isort: split
import gymnasium as _gymnasium
import lazy_loader as _lazy_loader

from sortinterp import tasks as _tasks

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

for _name in ("AdjacentSwap", "Swap"):
    if f"sortinterp/{_name}-v0" not in _gymnasium.registry:
        _gymnasium.register(
            f"sortinterp/{_name}-v0",
            entry_point=f"sortinterp.tasks.environment:{_name}",
            max_episode_steps=_tasks.MAX_EPISODE_STEPS,
        )
