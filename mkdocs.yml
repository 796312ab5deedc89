site_name: jmp_scale
site_description: Mixed-precision training for JAX, Flax and optax
# Links end in .html, so the built site also opens straight from the disk.
use_directory_urls: false

theme:
  name: material
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              returns_named_value: false
              returns_multiple_items: false

nav:
  - Home: index.md
  - Getting started: getting-started.md
  - Train:
      - train-step.md
      - flax.md
      - fine-tuning.md
      - examples.md
      - accumulation.md
      - sharding.md
      - checkpoints.md
      - migration.md
  - Control precision:
      - choosing.md
      - autocast.md
      - loss-scaling.md
      - policies.md
      - calibrate.md
  - Save memory and time:
      - memory.md
      - quantized.md
      - estimate.md
      - attention.md
      - master-weights.md
      - tuning.md
  - Find a problem:
      - diagnostics.md
      - dynamics.md
      - logs.md
  - Look up:
      - how-it-works.md
      - reference.md
      - cli.md
      - benchmarks.md
      - compatibility.md
      - contributing.md
