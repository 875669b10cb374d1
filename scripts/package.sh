#!/usr/bin/env bash
# Builds the wheel, and a chart whose default images are in REGISTRY, into FOLDER.
set -euo pipefail
registry=${1:?give the registry of the images} folder=$(realpath -m "${2:?give the folder to build into}")
cd "$(dirname "$0")/.."

copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
cp -r charts/nrl "$copy"
sed "s|^  registry: localhost$|  registry: $registry|" charts/nrl/values.yaml >"$copy/nrl/values.yaml"
helm package "$copy/nrl" --destination "$folder"
uv build --quiet --wheel --out-dir "$folder"
