"""Measuring a model outside training."""
