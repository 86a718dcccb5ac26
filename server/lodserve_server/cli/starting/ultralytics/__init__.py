"""Writes the whole pipeline for an export of Ultralytics, from its metadata."""
