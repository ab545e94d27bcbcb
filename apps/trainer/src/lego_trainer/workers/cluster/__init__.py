"""The workers on Ray. Nothing outside this package imports Ray."""
