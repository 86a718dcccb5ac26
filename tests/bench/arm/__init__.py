"""`make bench-arm`: estimates for NEON from emulation, which cannot be timed."""
