#!/usr/bin/env bash
# Rewrites requirements/*.txt from pyproject.toml. Arguments go to uv: `--upgrade` moves every pin.
set -euo pipefail
cd "$(dirname "$0")/.."
compile() { "${UV:-.venv/bin/uv}" pip compile --quiet pyproject.toml --python-version 3.12 --no-header --no-annotate "$@"; }

compile --all-extras --universal --output-file requirements/dev.txt "$@"
for extra in operator trainer; do
  rm -f "requirements/$extra.txt"
  compile --extra "$extra" --universal --constraint requirements/dev.txt --output-file "requirements/$extra.txt"
done
rm -f requirements/cuda.txt
compile --extra trainer requirements/cuda.in --python-platform x86_64-manylinux_2_39 \
  --constraint <(grep -v '^nvidia-cublas=' requirements/dev.txt) --override requirements/cuda-overrides.in \
  --output-file requirements/cuda.txt
