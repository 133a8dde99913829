"""Timings and GPU checks."""
