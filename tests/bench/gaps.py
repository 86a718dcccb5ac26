"""What a run skipped or failed to measure, in words that its owner can publish."""

import getpass
import re
import socket
import traceback
from contextlib import contextmanager, suppress

_PATH = re.compile(r"\w+://\S+|(?<![\w.)])[~.]*/[\w.][^\s'\"|]*")


class Unavailable(Exception):
    """Why something cannot be measured on this machine."""


class Gaps:
    def __init__(self):
        self.skipped, self.failed = {}, {}

    def skip(self, name, reason):
        self.skipped[name] = anonymous(str(reason))
        print(f"Skipped {name}: {self.skipped[name]}.\n")

    @contextmanager
    def measuring(self, name):
        """An error in the block costs only that block. Its whole text goes to standard error."""
        try:
            yield
        except Unavailable as reason:
            self.skip(name, reason)
        except Exception as error:
            traceback.print_exc()
            self.failed[name] = anonymous(f"{type(error).__name__}: {error}")
            print(f"**Failed** {name}: {self.failed[name]}\n")


def without_paths(text):
    return _PATH.sub("PATH", text)


def anonymous(reason):
    """One line, without paths, URLs, or the names of this host and this user."""
    reason = without_paths(" ".join(reason.split()))
    host = socket.gethostname()
    names = [host, host.partition(".")[0]]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        reason = re.sub(rf"\b{re.escape(name)}\b", "NAME", reason)
    return reason[:400].rstrip(".")
