site_name: shardwise
site_description: Train PyTorch models too large for one device
site_dir: build/manual
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it would come from another host; Pygments colours the code instead
  navigation_depth: 2

extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # reads the source, and never imports torch
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Getting started: index.md
  - Examples: examples.md
  - The library:
      - Sharding a model: sharding.md
      - Running on several ranks: ranks.md
      - Tensor parallelism: tensor-parallelism.md
      - Compiling the step: compile.md
      - Offload: offload.md
      - Checkpoints: checkpoints.md
      - State dicts: state-dicts.md
      - Hugging Face models: hugging-face.md
      - Accelerate, Trainer and Lightning: integrations.md
      - The wrapper class: wrapper.md
  - The command:
      - Fine-tuning: finetune.md
      - Data for fine-tuning: finetune-data.md
      - Planning memory: plan.md
      - Checking a machine: doctor.md
  - Reference:
      - Moving from PyTorch: migration.md
      - Troubleshooting: troubleshooting.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Survey: survey.md
      - API: api.md
      - The checkpoint format: checkpoint-format.md
      - Architecture: architecture.md
