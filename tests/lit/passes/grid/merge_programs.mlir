// RUN: attncc-opt %s -p attn-merge-programs --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t
// RUN: attncc-opt %s -p attn-merge-programs,attn-persist-programs --split-input-file | filecheck %s --check-prefix=QUEUE

// The rows of four programs follow each other. Those past the last program are masked, and the queue is shorter.
// CHECK-LABEL: tile.kernel neighbours
// CHECK-SAME:  merged = [0, 4]
// CHECK:       tile.num_programs() <axis = 0>
// CHECK:       %live_rows = tile.map mul_wrap(
// CHECK:       tile.map lt(%{{.*}}, %live_rows) : tensor<64xi1>
// CHECK:       tile.load({{.*}}) : tensor<64x32xf16>
// CHECK:       tile.dot({{.*}}) : tensor<64x32xf32>
// CHECK:       tile.store(%{{.*}}, %peaks, %{{.*}})
// REMARK:      each 4 programs along grid axis 0 become one
// QUEUE-LABEL: tile.kernel neighbours
// QUEUE:       %merged = tile.map add(
// QUEUE:       tile.map mul(%merged, %grid1)
tile.kernel neighbours() {
^bb0(%qs: tensor<1x32x!tile.ptr<f16>>, %k: tensor<32x32xf16>, %out: !tile.ptr<f32>, %on: i1, %fill: f16, %seed: f32):
  %height = tile.constant 16 : i32
  %program = tile.program_id() <axis = 0> : i32
  %start = tile.map mul_wrap(%program, %height) : i32
  %own = tile.range() : tensor<16xi32>
  %rows = tile.map add_wrap(%own, %start) : tensor<16xi32>
  %column = tile.expand(%rows) <axis = 1> : tensor<16x1xi32>
  %at = tile.map offset(%qs, %column) : tensor<16x32x!tile.ptr<f16>>
  %mask = tile.broadcast(%on) : tensor<16x32xi1>
  %other = tile.broadcast(%fill) : tensor<16x32xf16>
  %q = tile.load(%at, %mask, %other) : tensor<16x32xf16>
  %seeds = tile.broadcast(%seed) : tensor<16x32xf32>
  %s = tile.dot(%q, %k, %seeds) : tensor<16x32xf32>
  %peaks = tile.reduce max(%s) <axis = 1> : tensor<16xf32>
  %places = tile.map offset(%out, %rows) : tensor<16x!tile.ptr<f32>>
  tile.store(%places, %peaks)
} loc("neighbours":1:0)

// -----

// A maximum down the columns would take in the other programs' rows.
// CHECK-LABEL: tile.kernel across_rows
// CHECK-NOT:   merged
// CHECK:       tile.dot({{.*}}) : tensor<16x16xf32>
// REMARK:      not merged, since this needs the rows of one program together
tile.kernel across_rows() {
^bb0(%qs: tensor<1x32x!tile.ptr<f16>>, %k: tensor<32x16xf16>, %out: !tile.ptr<f32>, %on: i1, %fill: f16, %seed: f32):
  %height = tile.constant 16 : i32
  %program = tile.program_id() <axis = 0> : i32
  %start = tile.map mul_wrap(%program, %height) : i32
  %own = tile.range() : tensor<16xi32>
  %rows = tile.map add_wrap(%own, %start) : tensor<16xi32>
  %column = tile.expand(%rows) <axis = 1> : tensor<16x1xi32>
  %at = tile.map offset(%qs, %column) : tensor<16x32x!tile.ptr<f16>>
  %mask = tile.broadcast(%on) : tensor<16x32xi1>
  %other = tile.broadcast(%fill) : tensor<16x32xf16>
  %q = tile.load(%at, %mask, %other) : tensor<16x32xf16>
  %seeds = tile.broadcast(%seed) : tensor<16x16xf32>
  %s = tile.dot(%q, %k, %seeds) : tensor<16x16xf32>
  %peaks = tile.reduce max(%s) <axis = 0> : tensor<16xf32>
  %places = tile.map offset(%out, %rows) : tensor<16x!tile.ptr<f32>>
  tile.store(%places, %peaks)
} loc("across_rows":1:0)
