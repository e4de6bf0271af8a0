// RUN: attncc-opt %s -p 'attn-split-columns{arch=sm100}' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p 'attn-split-columns{consumers=1}' --split-input-file | filecheck %s
// RUN: attncc-opt %s -p attn-split-columns --split-input-file | filecheck %s --check-prefix=SHARED

// Each run of the program has all the scores, and half of the values.
// CHECK-LABEL: tile.kernel wide_values
// CHECK:      scf.for %part =
// CHECK:        %[[COLUMN:.*]] = tile.map mul(%part, %{{.*}}) : i32
// CHECK:        scf.for %j =
// CHECK:          tile.dot({{.*}}) <transpose_b> : tensor<64x64xf32>
// CHECK:          tile.load_box(%{{.*}}, %j, %[[COLUMN]]) : tensor<64x256xf16>
// CHECK:          tile.dot({{.*}}) : tensor<64x256xf32>
// CHECK:        tile.store_box(%{{.*}}, %{{.*}}, %{{.*}}, %[[COLUMN]])
// REMARK: this product is too wide, so the program runs 2 times
// Two consumers hold all of it.
// SHARED-LABEL: tile.kernel wide_values
// SHARED-NOT:  %part
// SHARED:      tile.dot({{.*}}) : tensor<64x512xf32>
!q = tensor<64x64xf16>
!s = tensor<64x64xf32>
!o = tensor<64x512xf32>
!v = tensor<64x512xf16>
tile.kernel wide_values() {
^bb0(%qs: !tile.descriptor<!q>, %ks: !tile.descriptor<!q>, %vs: !tile.descriptor<!v>, %out: !tile.descriptor<!v>, %n: i32):
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %nothing = tile.constant 0.0 : f32
  %no_scores = tile.broadcast(%nothing) : !s
  %start = tile.broadcast(%nothing) : !o
  %q = tile.load_box(%qs, %zero, %zero) : !q
  %total = scf.for %j = %zero to %n step %one iter_args(%acc = %start) -> (!o) : i32 {
    %k = tile.load_box(%ks, %j, %zero) : !q
    %s = tile.dot(%q, %k, %no_scores) <transpose_b> : !s
    %p = tile.map cast(%s) : tensor<64x64xf16>
    %v = tile.load_box(%vs, %j, %zero) : !v
    %sum = tile.dot(%p, %v, %acc) : !o
    scf.yield %sum : !o
  }
  %rounded = tile.map cast(%total) : !v
  tile.store_box(%out, %rounded, %zero, %zero)
} loc("wide_values":1:0)

// -----

// CHECK-LABEL: tile.kernel whole_rows
// CHECK-NOT:  %part
// REMARK: declined: all the columns of this product are needed together
!s = tensor<64x512xf32>
tile.kernel whole_rows() {
^bb0(%q: tensor<64x64xf16>, %k: tensor<64x512xf16>, %out: tensor<64x!tile.ptr<f32>>, %all: tensor<64xi1>):
  %nothing = tile.constant 0.0 : f32
  %zeros = tile.broadcast(%nothing) : !s
  %s = tile.dot(%q, %k, %zeros) : !s
  %peaks = tile.reduce max(%s) <axis = 1> : tensor<64xf32>
  tile.store(%out, %peaks, %all)
} loc("whole_rows":1:0)
