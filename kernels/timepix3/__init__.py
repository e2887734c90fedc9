"""Decoding of raw Timepix3 words on every target.

``words`` defines the bit fields, ``stages`` the data-parallel passes, ``records`` and ``clock`` the serial
pass between them, and ``decoder`` runs all three on one batch of words after another.
"""
