#!/bin/bash
#SBATCH -J fails -o %x.%j.out -e %x.%j.err
#SBATCH -t 5
set -euo pipefail
echo before
echo "no input" >&2
sh -c 'exit 3'
echo after
