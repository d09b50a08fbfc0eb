# The hook calls the Makefile, so it runs CI's linters, in the versions of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, import-linter and mypy
        entry: make lint
        language: system
        files: \.py$|^pyproject\.toml$|^constraints\.txt$
        pass_filenames: false
