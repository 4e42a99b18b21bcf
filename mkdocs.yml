# `make docs` gathers the pages in docs_dir, laid out as in the repository, and runs Zensical.
site_name: tfenv
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

theme:
  font: false # Web fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/reference/signatures.py]
            filters: ["!^_"]
            members_order: source
            group_by_category: false
            line_length: 76
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - Files:
          - docs/files.md
          - docs/moving.md
          - docs/filesystem-types.md
          - docs/libraries.md
          - docs/services.md
          - docs/commands.md
          - docs/tensorflow.md
      - Time and concurrency:
          - docs/threads.md
          - docs/cache.md
          - docs/asyncio.md
          - docs/processes.md
      - Tests:
          - docs/testing.md
          - docs/sealing.md
          - docs/power-cuts.md
          - docs/simulator.md
          - docs/races.md
          - docs/hosts.md
  - Backends:
      - docs/stores.md
      - docs/s3.md
      - docs/gcs.md
      - docs/azure.md
      - docs/sftp.md
      - docs/http.md
      - docs/wrappers.md
  - Reference:
      - docs/reference/env.md
      - docs/reference/aio.md
      - docs/reference/fs.md
      - docs/reference/errors.md
      - docs/reference/threads.md
      - docs/reference/cache.md
      - docs/reference/gfile.md
      - docs/reference/testing.md
  - Project:
      - CHANGELOG.md
      - docs/performance.md
      - docs/architecture.md
      - CONTRIBUTING.md
