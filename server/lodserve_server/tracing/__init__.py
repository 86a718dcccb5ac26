"""Sends each call's spans to an OpenTelemetry collector."""
