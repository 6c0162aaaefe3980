"""How NVIDIA's driver names a MIG instance and its device files."""

from __future__ import annotations

import re

_PROFILE = re.compile(r"(?:[0-9]c\.)?([0-9])g\.([0-9]{1,4})gb(?:[+-][a-z.]+)?")
_FIRST_MINOR, _MINORS_PER_CARD, _MINORS_PER_INSTANCE = 3, 135, 9


def profile_in(name: str) -> str | None:
    """`1g.5gb`, from a name such as `NVIDIA A100-SXM4-40GB MIG 1g.5gb`."""
    word = name.rpartition("MIG ")[2].strip()
    return word if _PROFILE.fullmatch(word) else None


def profile_size(profile: str) -> tuple[int, int] | None:
    """Its compute slices, and its bytes of memory."""
    match = _PROFILE.fullmatch(profile)
    return (int(match[1]), int(match[2]) << 30) if match else None


def usual_minors(card_minor: int, gpu_instance: int, compute_instance: int) -> tuple[int, int]:
    """Those of an instance's two capability files, as the driver lays out its table."""
    first = _FIRST_MINOR + card_minor * _MINORS_PER_CARD + gpu_instance * _MINORS_PER_INSTANCE
    return first, first + 1 + compute_instance


def device_files(card_minor: int, capability_minors: tuple[int, ...] = ()) -> tuple[str, ...]:
    return (f"/dev/nvidia{card_minor}", *(f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in capability_minors))
