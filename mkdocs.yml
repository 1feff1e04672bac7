site_name: stochapprox
strict: true
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            inherited_members: true
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            heading_level: 3
hooks: [docs/hooks.py]
exclude_docs: /hooks.py
validation:
  omitted_files: warn
  anchors: warn
not_in_nav: /training/results/
nav:
  - index.md
  - concepts.md
  - Training networks:
      - Tutorial: training/tutorial.md
      - Tasks: training/tasks.md
      - Reference: training/reference.md
      - Measured figures: training/measured.md
      - The paper's experiments: training/papers.md
  - Clustering:
      - Tutorial: clustering/tutorial.md
      - Tasks: clustering/tasks.md
      - Reference: clustering/reference.md
      - Measured figures: clustering/measured.md
  - Fitting a study:
      - Tutorial: studies/tutorial.md
      - Tasks: studies/tasks.md
      - Reference: studies/reference.md
      - Measured figures: studies/measured.md
  - Noisy simulators:
      - Tutorial: simulators/tutorial.md
      - Tasks: simulators/tasks.md
      - Reference: simulators/reference.md
      - Measured figures: simulators/measured.md
      - Bounds and step sizes: simulators/theory.md
  - changelog.md
  - contributing.md
