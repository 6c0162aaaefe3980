"""Sets of small numbers, such as ranks or cores, stored as integers with one bit for each member.

The set {0, 2, 3} is the *mask* 0b1101. Python's integers have no size limit, so one operation covers a whole cluster:

    a & b       the members of both         1 << n       the set {n}
    a | b       the members of either       a >> n & 1   1 if n is in a, else 0
    a & ~b      a without b                 sum(masks)   the union of sets that share no member
    a ^ b       a without b, where b is known to lie within a; quicker than `a & ~b`

The mask -1 (`ANY` in `model.request`) has every bit set and means "no restriction". Intersect it with a finite set
before you count it or iterate over it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

# These are plain aliases, which cost nothing at run time. The type checker does not tell them apart.
Mask = int  # a set of small numbers of any meaning
NodeMask = int  # a set of nodes: bit n is the node of rank n
CoreMask = int  # a set of one node's cores: bit n is the core with id n
GpuMask = int  # a set of one node's GPUs: bit n is `Layout.gpus[n]`, whose id need not be n
ClusterGpuMask = int  # a set of GPUs on any nodes, with the bits laid out by `index.columns.GpuGrid`

FEW_NODES = 64  # a mask of up to this many is cheap to visit node by node

if sys.version_info >= (3, 10):
    bit_count = int.bit_count
else:

    def bit_count(mask: Mask) -> int:
        """Return the number of members."""
        return bin(mask).count("1")


def first_bit(mask: Mask) -> int:
    """Return the lowest member, or -1 if the set is empty.

    Subtracting 1 flips the lowest set bit and the zeros below it: 0b10100 ^ 0b10011 is 0b111, which ends at that bit.

    >>> first_bit(0b10100)
    2
    """
    return (mask ^ (mask - 1)).bit_length() - 1 if mask else -1


def bits(mask: Mask) -> Iterator[int]:
    """Yield the members, the lowest first.

    Each costs a pass over the mask, so this suits callers that stop early. `IdSet.from_mask` is quicker for all members
    of a large set.

    >>> list(bits(0b10110))
    [1, 2, 4]
    """
    while mask:
        rest = mask & (mask - 1)  # without the lowest member: 0b10110 & 0b10101 is 0b10100
        yield (mask ^ rest).bit_length() - 1
        mask = rest


def lowest_bits(mask: Mask, count: int) -> Mask:
    """Return the `count` lowest members, or the whole set if it has no more than that.

    >>> bin(lowest_bits(0b110110, 3))
    '0b10110'
    """
    if bit_count(mask) <= count:
        return mask
    lowest = mask & -mask
    run = (lowest << count) - lowest  # `count` members in a row, from the lowest on
    if mask & run == run:
        return run
    rest = mask
    for _ in range(count):
        rest &= rest - 1  # drop the lowest member
    return mask ^ rest
