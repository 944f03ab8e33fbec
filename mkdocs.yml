site_name: visionkern
site_dir: build/manual
use_directory_urls: false # so that it opens from disk
theme:
  name: readthedocs
  highlightjs: false # it would come from a CDN
hooks: [docs/generate.py]
exclude_docs: |
  generate.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true }
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false } # as in "q, k, v: ..."

nav:
  - Start:
      - Overview: index.md
      - quickstart.md
      - install.md
      - CHANGELOG.md
  - Guides:
      - guides/loading.md
      - guides/predicting.md
      - guides/everyday.md
      - guides/hooks.md
      - guides/serving.md
      - guides/gpu.md
      - guides/labelling.md
      - guides/end_to_end.md
      - guides/training.md
      - guides/training_examples.md
      - guides/evaluation.md
      - guides/exporting.md
      - guides/accelerate.md
      - guides/ops.md
      - guides/benchmarking.md
  - Models:
      - models/florence2.md
      - models/falcon.md
      - models/yolo_world.md
      - models/detr.md
      - models/dq_detr.md
      - models/cpt.md
  - Reference:
      - reference/python.md
      - reference/ops.md
      - reference/layers.md
      - reference/metrics.md
      - reference/cli.md
      - reference/images.md
      - reference/files.md
  - Performance:
      - performance.md
      - kernel_figures.md
  - Contributing:
      - contributing/architecture.md
      - contributing/extending.md
      - contributing/testing.md
