"""gRPC calls from h2load, which sends faster than Python can."""

import struct
import subprocess
import tempfile

PREFIX = struct.Struct(">BI")


def run_h2load(address, path, request, flags, timeout=None):
    """Returns its report."""
    with tempfile.NamedTemporaryFile() as body:
        body.write(PREFIX.pack(0, len(request)) + request)
        body.flush()
        command = ["h2load", f"-d{body.name}", *flags]
        command += ["-Hcontent-type: application/grpc", "-Hte: trailers", f"http://{address}{path}"]
        return subprocess.check_output(command, text=True, timeout=timeout)
