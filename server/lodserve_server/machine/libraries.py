"""Settings of native libraries that must be made before those libraries are used."""

import os


def prepare_libraries() -> None:
    """Call it before importing gRPC, and before any thread can get a malloc arena."""
    from lodserve_server.machine.allocator import keep_large_blocks  # It loads only on Unix.

    keep_large_blocks()
    # gRPC would restart its threads in a step's forked child, where they crash.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
