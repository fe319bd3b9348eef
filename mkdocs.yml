site_name: spmd_types
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Learn: [tutorial.md, concepts.md, verdict.md, guarantees.md]
  - Commands: [verify.md, ci.md, lint.md, check.md, inference.md, ranks.md, stand-ins.md, scripts.md, profiles.md, report.md]
  - Guides: [megatron.md, torchtitan.md, data-parallel.md, transforms.md, migration.md]
  - Reference: [api.md, collectives.md, functions.md, operations.md, diagnostics.md]
  - Inside: [architecture.md, soundness.md, figures.md]
