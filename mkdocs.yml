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
not_in_nav: /results/
nav:
  - index.md
  - concepts.md
  - Training networks:
      - training-tutorial.md
      - choosing.md
      - auto.md
      - drop-in.md
      - from-muon.md
      - whitened.md
      - optimizer.md
      - large-models.md
      - gpu.md
      - communication.md
      - checkpoints.md
      - monitor.md
      - train.md
  - Clustering:
      - clustering-tutorial.md
      - from-scikit-learn.md
      - mixtures.md
      - em.md
  - Fitting a study:
      - pharmacokinetics.md
      - from-nlmixr2.md
      - mixed-effects.md
      - dosing.md
  - Noisy simulators:
      - simulator-tutorial.md
      - solve.md
      - minimize.md
      - solver-method.md
      - compression.md
      - theory.md
  - limits.md
  - benchmarks.md
  - experiments.md
  - reference.md
  - changelog.md
  - contributing.md
