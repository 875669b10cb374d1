#!/usr/bin/env bash
# Prints number=VERSION if the tag, the package and the chart all have that version.
set -euo pipefail
cd "$(dirname "$0")/.."

tag=${1:?give the tag, such as v0.1.0}
found=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' crds/nrl_api/__init__.py; sed -En 's/^(version|appVersion): //p' charts/nrl/Chart.yaml)
if [ "$(sort -u <<<"$found")" != "${tag#v}" ]; then
  echo "error: the tag is $tag, but the package, the chart and its appVersion have ${found//$'\n'/, }" >&2
  exit 1
fi
echo "number=${tag#v}"
