site_name: flyteplugins-agents
site_dir: .nox/site

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/core/src, packages/openai/src, packages/claude/src, packages/pydanticai/src, packages/adk/src]
          options:
            filters: ["!^_"]
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            show_signature_annotations: true
            merge_init_into_class: true

nav:
  - index.md
  - guarantees.md
  - SDKs: [openai.md, claude.md, pydanticai.md, adk.md, native.md, support.md]
  - Building: [running.md, tools.md, approval.md, memory.md, folders.md, code-mode.md, pipelines.md, state.md, testing.md]
  - Operating: [production.md, console.md, cluster.md, observing.md, runs.md, cli.md, journal.md, performance.md, crash-testing.md]
  - Reference: [api.md, migrating.md]
  - Maintaining: [architecture.md, adapters.md, checks.md, releasing.md]
