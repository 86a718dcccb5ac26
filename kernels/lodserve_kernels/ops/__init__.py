"""Operator declarations. The registry imports every module here."""
