"""Checking the device that a user names. A named device is honoured or refused, never ignored."""

from typing import Any


def checked_device(device: Any) -> str:
    """`device` as torch spells it; the CPU unless named. Only another device costs the import of torch."""
    name = "cpu" if device is None else str(device).strip().lower()
    if name == "cpu":
        return name
    import torch

    try:
        parsed = torch.device(name)
    except RuntimeError:
        raise ValueError(f'there is no device {device!r}. Use "cpu", "cuda", "cuda:1" or "mps".') from None
    if parsed.type == "cpu":
        return "cpu"
    backend: Any = getattr(torch, parsed.type, None)
    count = backend.device_count() if hasattr(backend, "device_count") and backend.is_available() else 0
    if (parsed.index or 0) >= count:
        raise ValueError(
            f'device="{name}" was asked for, but torch {torch.__version__} finds {count or "no"} {parsed.type} '
            f'device{"s" * (count != 1)} here. Use device="cpu", or install a build of torch that supports yours.'
        )
    return str(parsed)
