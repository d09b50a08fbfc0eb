site_name: fewmax
site_description: Sampled softmax, NCE and screening for PyTorch models with many classes
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder
hooks: [tools/website.py]
exclude_docs: "*.py"
extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)|&[lg]t;'  # "topk" finds head.topk

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Start:
      - Overview: README.md
      - getting-started.md
      - The lesson: lesson.md
      - Choosing a loss and a sampler: choosing.md
      - 中文:
          - 概览: README.zh-CN.md
          - 教程: lesson.zh-CN.md
  - Guides:
      - library.md
      - recommenders.md
      - catalogue.md
      - serving.md
      - gpu.md
      - distributed.md
      - extending.md
      - examples.md
  - Integrations:
      - hugging-face.md
      - frameworks.md
  - Command-line tools:
      - language-models.md
      - rescoring.md
      - word-vectors.md
      - subwords.md
  - Migration:
      - tensorflow.md
      - gensim.md
      - CHANGELOG.md
  - Reference:
      - api.md
      - commands.md
      - edge-cases.md
      - text.md
      - formats.md
      - hooks.md
      - mathematics.md
      - benchmarks.md
  - Development:
      - CONTRIBUTING.md
      - development.md
      - kernels.md
