"""gRPC and HTTP calls from h2load, which sends faster than Python can."""

import struct
import subprocess
import tempfile

PREFIX = struct.Struct(">BI")


def run_h2load(address, path, request, flags, timeout=None):
    """Returns its report."""
    flags = [*flags, "-Hcontent-type: application/grpc", "-Hte: trailers"]
    return _run(f"http://{address}{path}", PREFIX.pack(0, len(request)) + request, flags, timeout)


def post_with_h2load(url, body, headers, flags, timeout=None):
    """Speaks HTTP/1.1, and returns its report."""
    flags = ["--h1", *flags, *(f"-H{name}: {value}" for name, value in headers.items())]
    return _run(url, body, flags, timeout)


def _run(url, body, flags, timeout):
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        command = ["h2load", f"-d{file.name}", *flags, url]
        return subprocess.check_output(command, text=True, timeout=timeout)
