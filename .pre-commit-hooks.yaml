- id: spmd-types-lint
  name: spmd-types lint
  description: Find mistakes in distributed PyTorch code, without running it.
  entry: spmd-types lint
  language: python
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"

- id: spmd-types-lint-system
  name: spmd-types lint
  description: The same, with the spmd-types that is installed already.
  entry: spmd-types lint
  language: system
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
