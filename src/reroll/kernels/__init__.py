"""Attention, recurrence, experts and the head.

`interface.py` has each signature, and `pytorch/` and `triton/` have the bodies.
"""
