"""How a call names its session."""

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

# These are keys of a call's metadata. A session's name is percent-encoded.
SESSION_KEY = "lodserve-session"
CALL_ID_KEY = "lodserve-call-id"

_LONGEST_NAME = 256


def checked_session(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InvalidArgumentError(
            f"session = {shown(name)}, but must be a string of 1 to {_LONGEST_NAME} "
            "printable characters"
        )
    return name
