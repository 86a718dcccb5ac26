"""The routes under /v1: our own, and DeepStack's."""
