#!/usr/bin/env bash
# Makes .venv with attncc and its development tools, unless it is already there and up to date.
set -euo pipefail
cd "$(dirname "$0")"
if ! cmp -s pyproject.toml .venv/installed.toml; then
  [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet "torch==2.13.0" "triton==3.6.0" --editable ".[dev]"
  cp pyproject.toml .venv/installed.toml
fi
