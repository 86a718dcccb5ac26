"""Lets libFuzzer steer code that was written for a random generator."""

import hashlib
import io
import random


class Choices(random.Random):
    """Reads its numbers from `data`, mostly a byte each, so that a mutation changes little."""

    def __init__(self, data):
        # Zeros past the end would make all short inputs alike.
        self._stream = io.BytesIO(data + hashlib.shake_128(data).digest(512))

    def edits(self):
        """Mostly few, as the first error hides the rest."""
        return range(self.choice([1, 1, 1, 2, 2, 3, 4, 8]))

    def random(self):
        return self.getrandbits(8) / 256

    def getrandbits(self, bits):
        return int.from_bytes(self._stream.read((bits + 7) // 8), "little") % (1 << bits)

    def randrange(self, start, stop=None):
        start, stop = (0, start) if stop is None else (start, stop)
        return start + self.getrandbits((stop - start - 1).bit_length()) % (stop - start)

    def choice(self, items):
        return items[self.randrange(len(items))]
