#!/usr/bin/env bash
# The kernel timings of docs/benchmarks.md. Needs an H100, and `pip install fa3-fwd` for FlashAttention-3.
set -euo pipefail
cd "$(dirname "$0")/.."
results=${1:-benchmarks/results}
bench() { python -m attncc bench --rounds 3 "$@"; }

bench examples/causal.py examples/causal_two_loops.py --shape 2,32,8192 --shape 8,32,2048 --shape 1,32,16384 \
  -o "$results/causal.json"
bench examples/causal.py --q-scale 4 -o "$results/q_times_4.json"
bench examples/causal.py --q-scale 32 -o "$results/q_times_32.json"
bench examples/causal.py benchmarks/head_dim_64.py --schedule polynomial=1 -o "$results/polynomial.json"
bench examples/full.py benchmarks/head_dim_{64,256}.py \
  examples/{window_softcap,sigmoid,bias,max_logit,matmul,dropout,power,streaming,differential,pointers}.py \
  examples/{fp8,sigmoid_backward}.py \
  -o "$results/variants.json"
python benchmarks/chart.py "$results"/{causal,variants}.json
