// RUN: attncc-opt %s -p 'attn-pair-programs,attn-assign-roles{arch=sm100},attn-plan-pipeline{arch=sm100},attn-expand-pipeline,attn-interleave-matmuls,attn-allocate-tensor-memory,attn-assign-layouts{arch=sm100},attn-insert-barriers{arch=sm100},attn-allocate-registers{arch=sm100}' | filecheck %s

// Each thread of a consumer has a whole row. The roles of one warp share a warpgroup, and the four warpgroups share
// 512 registers.
// CHECK:      pipe.role consumer0() <registers = 208, warps = 4>
// CHECK:        tmem.load({{.*}}) : tensor<128x128xf32, #layout.blocked<[1 : i64, 1 : i64], [32 : i64, 1 : i64], [4 : i64, 1 : i64],
// CHECK:      pipe.role consumer1() <registers = 208, warps = 4>
// CHECK:      pipe.role correction() <registers = 56, warps = 4>
// CHECK:      pipe.role mma() <registers = 40, warps = 1>
// CHECK:      pipe.role epilogue() <registers = 40, warps = 1>
// CHECK:      pipe.role producer() <registers = 40, warps = 1>
!q = tensor<128x128xf16>
!k = tensor<128x128xf16>
!s = tensor<128x128xf32>
tile.kernel attention() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!k>, %vs: !tile.descriptor<!k>, %os: !tile.descriptor<!s>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nought = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nought) : !s
  %m = tile.program_id() <axis = 0> : i32
  %q = tile.load_box(%qs, %m, %zero) : !q
  %o = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !k
    %s = tile.dot(%q, %k, %zeros) : !s
    %factor = tile.reduce max(%s) <axis = 1> : tensor<128xf32>
    %alpha = tile.expand(%factor) <axis = 1> : tensor<128x1xf32>
    %p = tile.map cast(%s) : !q
    %v = tile.load_box(%vs, %j, %zero) : !k
    %scaled = tile.map mul(%acc, %alpha) : !s
    %next = tile.dot(%p, %v, %scaled) : !s
    scf.yield %next : !s
  }
  tile.store_box(%os, %o, %m, %zero)
} loc("attention":1:0)
