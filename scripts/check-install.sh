#!/usr/bin/env bash
# Install as a user would, into a new environment, and run both commands outside the checkout.
#
#   scripts/check-install.sh NEW_VENV
set -euo pipefail
venv=${1:?Name a folder for the new virtual environment.}
checkout=$(cd "$(dirname "$0")/.." && pwd)

"${PYTHON:-python3}" -m venv "$venv"
bin=$(cd "$venv/bin" && pwd)
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cd "$elsewhere"
unset PYTHONPATH
pip() { "$bin/python" -m pip --quiet --disable-pip-version-check "$@"; }

pip wheel --no-deps --wheel-dir dist "$checkout"
pip install -c "$checkout/constraints.txt" dist/*.whl
"$bin/gibbsvi" study quick --out study
"$bin/vae-certificates" run quick --out vae
for file in study/{summary.csv,rates.csv,rates.png,rates.pdf,report.html} \
    vae/{bounds.csv,bounds.md,bounds.tex,report.html}; do
    [[ -s $file ]] || { echo "The quick presets did not write $file." >&2 && exit 1; }
done

if [[ -e $checkout/.git ]]; then # an unpacked archive has no commit to install
    pip install --force-reinstall --no-deps "git+file://${checkout// /%20}"
    "$bin/gibbsvi" report study >/dev/null
    certificate=$(find vae -name certificate.json -print -quit)
    "$bin/vae-certificates" verify "$(dirname "$certificate")"
fi
