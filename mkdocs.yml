site_name: concept-bayes
theme:
  name: material
  font: false
nav:
  - Start: index.md
  - What a model means: meaning.md
  - Concepts and priors: concepts.md
  - Meshes and the sphere: geostatistics.md
  - Space and time: space-time.md
  - Results: results.md
  - The report, and failed runs: report.md
  - Command line and configs: config.md
  - Modes and temperature: temperature.md
  - Inside NumPyro: numpyro.md
  - Coming from PyMC, NumPyro or INLA: coming-from.md
  - How the sampler is chosen: sampler.md
  - Long runs and clusters: long-runs.md
  - A quick approximation: approximation.md
  - Calibration: calibration.md
  - Performance: performance.md
  - Extending: extending.md
  - Architecture: architecture.md
  - API: api.md
markdown_extensions:
  - tables
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
