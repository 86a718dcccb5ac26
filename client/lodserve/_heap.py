"""Spares large calls the page faults of fresh memory, without a call to `mallopt`.

A call holds its message twice, since gRPC copies it. Once both copies are freed, glibc gives them
back to the system, and the next call faults them in again: 3,000 pages for a 1080p frame. glibc
keeps free memory up to twice the largest mapped block that it has seen freed, unless the program
has set its own thresholds. So we free one untouched block of a few messages' size.
"""

_MESSAGES_IN_A_BLOCK = 3
_LARGEST_BLOCK = (32 << 20) - (128 << 10)  # glibc learns nothing from a block of 32 MiB or more.
_block_size = 1 << 20


def expect_messages_of(size: int) -> None:
    global _block_size
    if (wanted := min(_MESSAGES_IN_A_BLOCK * size, _LARGEST_BLOCK)) > _block_size:
        _block_size = wanted
        bytes(wanted)
