#!/usr/bin/env bash
# Install the committed code outside the checkout, from a wheel and from a git URL, and run the
# quickstart on each. Arguments go to the quickstart: scripts/check_install.sh --steps 1
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install() {
  uv pip install --quiet --python env "$@"
}

quickstart() {
  env/bin/python -m rlmesh.train --config quickstart --out "$1-run" "${@:2}" | tee "$1.log"
  test -s "$1-run/model/model.safetensors"
}

git clone --quiet "$checkout" source
uv build --quiet --wheel --out-dir dist source
uv venv --quiet --python '>=3.11,<3.13' env

echo "== From a wheel, without TorchStore"
install dist/rlmesh-*.whl
quickstart wheel "$@"
grep -q "TorchStore is not installed" wheel.log

echo "== From a git URL, with TorchStore"
uv pip uninstall --quiet --python env rlmesh
install "git+file://$checkout"
install --no-deps torchstore==0.1.2 pygtrie
quickstart git "$@"
grep -q '"torchstore": "0.1.2"' git-run/config.json

cmp wheel-run/episodes.jsonl git-run/episodes.jsonl
echo "Both installs ran, and sampled the same episodes."
