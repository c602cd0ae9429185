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
  - Start here: [index.md, production.md, approval.md, folders.md, cluster.md]
  - Your SDK: [running.md, openai.md, claude.md, pydanticai.md, adk.md, native.md]
  - Build: [tools.md, memory.md, pipelines.md, code-mode.md, testing.md]
  - Operate: [runs.md, store.md, console.md, troubleshooting.md, migrating.md]
  - Reference: [guarantees.md, replay.md, support.md, performance.md, crash-testing.md, api.md]
  - For maintainers: [architecture.md, journal.md, adapters.md, maintaining.md]
