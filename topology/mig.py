"""Read the profile names of NVIDIA's MIG (Multi-Instance GPU), and name an instance's device files."""

from __future__ import annotations

import re
from typing import NamedTuple

_PROFILE = re.compile(r"(?:(?P<own_slices>[0-9])c\.)?(?P<slices>[0-9])g\.(?P<gib>[0-9]{1,4})gb(?:[+-][a-z.]+)?")
# A profile after a card's name, or the start of one, as in the type a100_3g.
_PROFILE_IN_NAME = re.compile(r"(?:MIG[ _])?(?<![a-z0-9])(?:[0-9]c\.)?[0-9]g\.[0-9]+gb|(?:^|_)[1-47]g\.?$", re.I)

# The layout of the driver's table of capability files, /dev/nvidia-caps/nvidia-capN.
_FIRST_MINOR = 3
_MINORS_PER_CARD = 135
_MINORS_PER_INSTANCE = 9


class ProfileSize(NamedTuple):
    """The part of a card that an instance of one profile takes."""

    slices: int  # of compute; `1c.3g.20gb` takes one of its GPU instance's three
    memory: int  # bytes


def profile_in(name: str) -> str | None:
    """Return the profile in a device's name: `1g.5gb` for `NVIDIA A100-SXM4-40GB MIG 1g.5gb`."""
    word = name.rpartition("MIG ")[2].strip()
    return word if _PROFILE.fullmatch(word) else None


def card_in(name: str) -> str | None:
    """Return the part of a MIG instance's model or GPU type that names its card, or None if it is not an instance's.

    >>> [card_in(name) for name in ("NVIDIA A100 MIG 1g.5gb", "a100_3g", "1g.5gb", "a100")]
    ['NVIDIA A100', 'a100', '', None]
    """
    profile = _PROFILE_IN_NAME.search(name)
    return name[: profile.start()].rstrip(" _-") if profile else None


def profile_size(profile: str) -> ProfileSize | None:
    """Return the size that a profile such as `1g.5gb` states, or None if the text is not a profile."""
    match = _PROFILE.fullmatch(profile)
    if match is None:
        return None
    return ProfileSize(slices=int(match["own_slices"] or match["slices"]), memory=int(match["gib"]) << 30)


def usual_minors(card_minor: int, gpu_instance: int, compute_instance: int) -> tuple[int, int]:
    """Return the minor numbers that the driver normally gives a GPU instance's and a compute instance's files."""
    gpu_instance_minor = _FIRST_MINOR + card_minor * _MINORS_PER_CARD + gpu_instance * _MINORS_PER_INSTANCE
    return gpu_instance_minor, gpu_instance_minor + 1 + compute_instance


def device_files(card_minor: int, capability_minors: tuple[int, ...] = ()) -> tuple[str, ...]:
    """Return the card's device file, followed by a MIG instance's capability files if their minors are given."""
    capability_files = [f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in capability_minors]
    return (f"/dev/nvidia{card_minor}", *capability_files)
