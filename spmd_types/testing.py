"""Helpers for tests: a mesh with no devices behind it."""

from ._runtime.fake_mesh import fake_mesh

__all__ = ["fake_mesh"]
