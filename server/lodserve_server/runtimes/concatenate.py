"""A program that reads a list of bytes and file ranges, and writes their contents in order."""

import marshal
import os
import sys

_CHUNK = 1 << 18


def main() -> None:
    for piece in marshal.load(sys.stdin.buffer):
        if isinstance(piece, bytes):
            sys.stdout.buffer.write(piece)
            continue
        path, start, left = piece
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(file, start, os.SEEK_SET)
        while left:
            if not (chunk := os.read(file, min(left, _CHUNK))):
                raise EOFError(path)
            left -= sys.stdout.buffer.write(chunk)
        os.close(file)


if __name__ == "__main__":
    main()
