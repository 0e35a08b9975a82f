site_name: fvgp_jax
theme:
  name: readthedocs
nav:
  - index.md
  - functional.md
  - kernels.md
  - geostatistics.md
  - likelihoods.md
  - slopes.md
  - training.md
  - distributions.md
  - batches.md
  - composing.md
  - series.md
  - large.md
  - inducing.md
  - porting.md
  - saving.md
  - limits.md
  - benchmarks.md
  - architecture.md
  - reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            inherited_members: true
            docstring_options:
              warnings: false  # one entry may describe several arguments
validation:
  anchors: warn
