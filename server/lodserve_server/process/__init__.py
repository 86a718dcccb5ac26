"""The server as a process: its event loop, its signals and its exit."""
