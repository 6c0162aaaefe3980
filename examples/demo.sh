#!/bin/sh
# A GPU that the plain restriction loses, the finding that names it, and the cure. No GPU is needed.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"
cp "$here/R.json" R.json
rverify synth l3-scrambled -o node.xml

say() { printf '\n# %s\n' "$1"; }
run() { echo "\$ $*" && "$@"; }

say "A node whose GPUs hang under its L3 caches. The job in R.json holds cores 0-7, and GPUs 0 and 4."
run rverify show node.xml

say "A nested Flux instance restricts the topology to the job's cores, and GPU 0 vanishes."
run rverify restrict node.xml -R R.json --stock -o stock.xml
if run rverify check R.json --topology node.xml --seen stock.xml; then exit 1; fi

say "rverify's restriction keeps exactly the job's GPUs, under their own ids."
run rverify restrict node.xml -R R.json -o cured.xml
run rverify show cured.xml
run rverify check R.json --topology node.xml --seen cured.xml
