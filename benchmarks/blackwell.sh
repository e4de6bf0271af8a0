#!/usr/bin/env bash
# For a B200: the GPU tests, then each example beside its peers. What hangs is stopped, and named.
set -uo pipefail
cd "$(dirname "$0")/.."
limit=${LIMIT:-300}
failed=()

# A worker that times out is replaced, and its test is reported by name.
python -m pytest -m gpu -n 4 --max-worker-restart 1000 --timeout "$limit" --timeout-method thread || failed+=("the GPU tests")
for file in examples/*.py benchmarks/head_dim_*.py; do
  timeout --kill-after 10 "$limit" python -m attncc bench "$file" -o "out/$(basename "$file" .py).json"
  case $? in
    0) ;;
    124 | 137) failed+=("$file, which hung for $limit s") ;;
    *) failed+=("$file") ;;
  esac
done
for what in "${failed[@]}"; do echo "FAILED: $what"; done
exit $((${#failed[@]} > 0))
