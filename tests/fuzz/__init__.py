"""Coverage-guided fuzzers. docs/development.md says how to run them."""
