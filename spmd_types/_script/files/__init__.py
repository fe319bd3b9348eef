"""Holding back a script's writes.

The script sees the real files through an overlay, which lies in a scratch folder and takes every
change. So there is nothing to undo, however the run ends.
"""
