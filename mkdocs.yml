site_name: spmd_types
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Start: [start.md, stacks.md, verdict.md, glossary.md]
  - Commands: [verify.md, check.md, inference.md, lint.md, ranks.md, scripts.md, ci.md, cost.md, report.md, profiles.md]
  - Annotations: [concepts.md, data-parallel.md, megatron.md, functions.md, migration.md]
  - Reference: [api.md, collectives.md, operations.md, diagnostics.md, platforms.md, figures.md]
  - Contributing: [architecture.md, integrations.md]
