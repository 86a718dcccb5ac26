"""The gate, which decides who gets in, and what it watches."""
