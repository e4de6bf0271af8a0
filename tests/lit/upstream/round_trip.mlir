// Upstream MLIR reads our generic form, and what it prints is the same IR to us. It numbers the values its own way,
// so both sides are compared as it prints them.
// REQUIRES: mlir

// DEFINE: %{input} =
// DEFINE: %{check} = %{input} | attncc-opt --print-op-generic | %mlir-round-trip > %t.upstream \
// DEFINE:   && attncc-opt --print-op-generic < %t.upstream | %mlir-round-trip | cmp - %t.upstream

// REDEFINE: %{input} = attncc-opt %S/../dialects/attn.mlir
// RUN: %{check}
// REDEFINE: %{input} = attncc-opt %S/../dialects/cluster.mlir
// RUN: %{check}
// REDEFINE: %{input} = attncc-opt %S/../dialects/hw.mlir
// RUN: %{check}
// REDEFINE: %{input} = attncc-opt %S/../dialects/layout.mlir
// RUN: %{check}
// REDEFINE: %{input} = attncc-opt %S/../dialects/pipe.mlir
// RUN: %{check}
// REDEFINE: %{input} = attncc-opt %S/../dialects/tile.mlir
// RUN: %{check}
// REDEFINE: %{input} = attncc-opt %S/../dialects/tmem.mlir
// RUN: %{check}

// REDEFINE: %{input} = attncc compile %examples/causal.py --arch sm100 --emit allocate-registers -o -
// RUN: %{check}
// REDEFINE: %{input} = attncc compile %examples/causal.py --arch sm90 --emit allocate-registers -o -
// RUN: %{check}
// RUN: attncc-opt < %t.upstream | filecheck %s

// CHECK: tile.kernel kernel()
// CHECK: pipe.role consumer0() <registers = 240, warps = 4>
// CHECK: hw.mma(
// CHECK: pipe.role producer() <registers = 24, warps = 1>
