"""The kinds of step. Each imports its library only when a pipeline uses it."""
