# The hooks run the tools in .venv, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import rules
        entry: python3 dev.py lint
        language: system
        types_or: [python, toml, jupyter]
        pass_filenames: false
