"""Everything of ours that reads bytes from outside. An input's first byte chooses the reader.

Only a LodserveError may escape, and never an InternalError. Each reader gets both raw bytes and
well-formed input that is built from them.
"""

from fuzz import files, messages, web
from fuzz.choices import Choices
from lodserve_proto.errors import InternalError, LodserveError

LONGEST = 2048

READERS = [*messages.READERS, *files.READERS, *web.READERS]
GOALS = [f"{reader.name} {end}" for reader in READERS for end in ("accepted", "refused")]
GOALS += ["repeat", "payload detached", *web.GOALS]


def seeds():
    for index, reader in enumerate(READERS):
        for sample in reader.samples:
            yield bytes([2 * index]) + sample
        for sample in range(len(reader.samples)):
            yield bytes([2 * index + 1, sample, *(sample * k % 251 for k in range(37, 43))])


def check(data, reached):
    index, is_built = divmod(int.from_bytes(data[:1]), 2)
    reader = READERS[index % len(READERS)]
    content = reader.build(Choices(data[1:32])) if is_built else data[1:]
    try:
        try:
            reader.read(content, reached)
            reached[f"{reader.name} accepted"] += 1
        except InternalError:
            raise
        except LodserveError:
            reached[f"{reader.name} refused"] += 1
    except Exception as error:
        error.add_note(f"{reader.name}: {content[:1000]!r}")
        raise
