#!/bin/sh
# Checks a running cluster of two or more workers, as a user, from a folder that the workers share.
set -eu
examples=$(dirname "$0")/../examples
scratch=$(mktemp -d "$PWD/smoke.XXXXXX")
trap 'rm -r "$scratch"' EXIT
cp "$examples/allreduce.c" "$examples/pipeline.py" "$examples/pipeline.toml" "$scratch"
cd "$scratch"
path=/opt/cplane/bin:/usr/bin:/bin # The image's, since a task gets its submitter's.

for library in mpich openmpi; do
    cplane run --env PATH=$path "mpicc.$library" allreduce.c -o "$library"
    cplane run -N 2 -n 4 -O "./$library" | tee ranks
    test "$(grep -c 'sum 6' ranks)" = 4
done

cplane=$(command -v cplane)
PATH=$path "$cplane" topo up pipeline.toml --name smoke
for step in configure start stop reset down; do
    cplane topo $step smoke
done
echo 'the cluster works'
