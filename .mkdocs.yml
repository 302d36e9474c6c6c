site_name: mmljax
site_description: Minimum Message Length inference for any model written in JAX
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            inherited_members: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
              # Arguments that share a description share a line.
              warn_unknown_params: false
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - MML in five minutes: index.md
  - Models:
      - models.md
      - priors.md
      - regression.md
      - catalogue.md
      - numpyro.md
      - row_parameters.md
      - effects.md
      - censoring.md
      - dependent.md
      - solvers.md
      - extending.md
  - Analyses:
      - data.md
      - fitting.md
      - compilation.md
      - devices.md
      - results.md
      - predictions.md
      - uncertainty.md
      - reports.md
      - checks.md
      - comparing.md
      - mixtures.md
      - factors.md
      - terms.md
      - segments.md
      - networks.md
      - trees.md
      - automata.md
      - simulation.md
      - sklearn.md
      - derivatives.md
      - strict_mml.md
  - troubleshooting.md
  - Methods and evidence:
      - lengths.md
      - fisher.md
      - reproductions.md
      - performance.md
  - reference.md
  - architecture.md
