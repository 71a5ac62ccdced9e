site_name: kerasutils
site_description: Branches, loops, routing and shapes for custom Keras 3 layers.
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

nav:
  - Overview: index.md
  - Installing: installing.md
  - Writing layers:
      - autograph.md
      - indexing.md
      - data-sizes.md
      - conditionals.md
      - loops.md
      - routing.md
      - experts.md
      - shapes.md
      - sequences.md
      - run-time-checks.md
      - layers.md
      - constants.md
      - sparse.md
      - torchlike.md
  - Using them:
      - inspecting.md
      - checking.md
      - exporting.md
      - generating.md
      - export-limits.md
      - tf-data.md
      - distributed.md
  - Help:
      - troubleshooting.md
      - migrating.md
      - backends.md
      - performance.md
      - architecture.md
      - testing.md
  - API reference:
      - reference/kerasutils.md
      - reference/layers.md
      - reference/inspection.md
      - reference/testing.md
      - reference/sparse.md
      - reference/torchlike.md

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [scripts/fence_examples.py]
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
