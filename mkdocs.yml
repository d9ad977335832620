site_name: sapwood
nav:
  - index.md
  - why.md
  - tutorial.md
  - models.md
  - paths.md
  - parameters.md
  - files.md
  - explaining.md
  - many-parts.md
  - speed.md
  - integrations.md
  - autofit.md
  - accelerators.md
  - stored-data.md
  - migrating.md
  - errors.md
  - limits.md
  - benchmarks.md
  - reference.md
  - architecture.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            heading_level: 3
