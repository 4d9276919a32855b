site_name: reroll
site_dir: build/manual
strict: true
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - index.md
  - concepts.md
  - Guides:
      - guides/maths.md
      - guides/code.md
      - guides/agent.md
      - guides/images.md
      - guides/preferences.md
      - guides/small-card.md
      - guides/not-learning.md
      - guides/export.md
  - Reference:
      - options.md
      - api.md
      - support.md
      - Inputs: [files.md, data.md, images.md, rewards.md, models.md]
      - Episodes and tasks: [agents.md, environments.md, tasks.md, curriculum.md]
      - Methods: [methods.md, extending.md, own-loop.md, from-trl.md]
      - Runs: [runs.md, metrics.md, evaluation.md, studies.md]
      - Hardware: [gpu.md, scaling.md]
      - Figures: [performance.md, results.md]
