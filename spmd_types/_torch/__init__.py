"""The only package that names PyTorch's private bindings, and the one way to patch."""
