"""The real curl, for a route that answers with JSON."""

import json
import subprocess


def curl(url, *arguments, stdin=b""):
    """Returns the status and the reply. A bare NaN or Infinity in it is an error."""
    command = ["curl", "-sSg", "--noproxy", "*", "-w", "\n%{http_code}", *map(str, arguments), url]
    done = subprocess.run(command, input=stdin, capture_output=True, check=True, timeout=60)
    body, _, status = done.stdout.rpartition(b"\n")
    return int(status), json.loads(body, parse_constant=_refuse)


def _refuse(name):
    raise ValueError(f"{name} is not JSON")
