// RUN: attncc-opt %s -p attn-hoist-descriptors --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// A descriptor of the arguments becomes a parameter, whose source tells the host how to make it.
// CHECK-LABEL: tile.kernel from_arguments
// CHECK-SAME: ["describe", 0, {{.}}["arg", 1], ["constant", 64]], {{.}}["constant", 64], ["constant", 1]], "nan"]
// CHECK-NEXT: %d: !tile.descriptor<tensor<8x64xf16>>
// CHECK-NEXT: %x = tile.load_box(%d, %i, %i)
// CHECK-NEXT: tile.store_box(%d, %x, %n, %i)
// REMARK: attn-hoist-descriptors: the descriptor is made on the host
tile.kernel from_arguments() {
^bb0(%p: !tile.ptr<f16>, %n: i32, %i: i32):
  %one = tile.constant 1 : i64
  %width = tile.constant 64 : i32
  %pitch = tile.constant 64 : i64
  %d = tile.describe(%p, %n, %width, %pitch, %one) <pad_nan> : !tile.descriptor<tensor<8x64xf16>>
  %x = tile.load_box(%d, %i, %i) : tensor<8x64xf16>
  tile.store_box(%d, %x, %n, %i)
}

// -----

// A base that varies by program becomes two leading coordinates, which count 2^33 and 2^3 elements, modulo 2^64 bytes.
// CHECK-LABEL: tile.kernel moving_base
// CHECK-SAME: {{.}}["constant", 8589934592], ["constant", 8], ["arg", 2], ["constant", 1]]
// CHECK-NEXT: %d: !tile.descriptor<tensor<1x1x8x64xf16>>
// CHECK:      %[[BITS:.*]] = tile.constant 33 : i64
// CHECK-NEXT: tile.map shru(%[[OFFSET:.*]], %[[BITS]])
// CHECK:      %[[HIGH:.*]] = tile.map and
// CHECK:      %[[THREE:.*]] = tile.constant 3 : i64
// CHECK-NEXT: tile.map shru(%[[OFFSET]], %[[THREE]])
// CHECK:      %[[LOW:.*]] = tile.map and
// CHECK-NEXT: tile.store_box(%d, %x, %[[HIGH]], %[[LOW]], %n, %n)
tile.kernel moving_base() {
^bb0(%p: !tile.ptr<f16>, %n: i32, %pitch: i64, %x: tensor<8x64xf16>):
  %one = tile.constant 1 : i64
  %head = tile.program_id() <axis = 0> : i32
  %start = tile.map mul(%head, %n) : i32
  %base = tile.map offset(%p, %start) : !tile.ptr<f16>
  %d = tile.describe(%base, %n, %n, %pitch, %one) : !tile.descriptor<tensor<8x64xf16>>
  tile.store_box(%d, %x, %n, %n)
}

// -----

// A size that varies by program becomes a fixed size of 2^30, whose end is moved to the sequence's end.
// The box must be known not to start before row 0, as a quotient of a program's number is.
// CHECK-LABEL: tile.kernel moving_end
// CHECK-SAME: ["constant", 1073741824], ["constant", 1073741824], ["constant", 1073741824], ["arg", 1]]
// CHECK-NEXT: %d: !tile.descriptor<tensor<1x1x8x64xf16>>
// CHECK:      %[[FAR:.*]] = tile.constant 1073741824 : i32
// CHECK:      %[[SPARE:.*]] = tile.map sub(%[[FAR]], %{{.*}})
// CHECK:      %[[ROW:.*]] = tile.map add(%row, %[[SPARE]])
// CHECK-NEXT: tile.store_box(%d, %x, %{{.*}}, %{{.*}}, %[[ROW]], %n)
tile.kernel moving_end() {
^bb0(%p: !tile.ptr<f16>, %n: i32, %pitch: i64, %x: tensor<8x64xf16>):
  %one = tile.constant 1 : i64
  %three = tile.constant 3 : i32
  %rows = tile.program_id() <axis = 0> : i32
  %row = tile.map div(%rows, %three) : i32
  %d = tile.describe(%p, %rows, %n, %pitch, %one) : !tile.descriptor<tensor<8x64xf16>>
  tile.store_box(%d, %x, %row, %n)
}

// -----

// So are the rows of a loop that takes four steps for each tile, from the last tile to the first.
// CHECK-LABEL: tile.kernel backwards
// CHECK:      scf.for
// CHECK:        tile.store_box(%d,
tile.kernel backwards() {
^bb0(%p: !tile.ptr<f16>, %n: i32, %pitch: i64, %count: i32, %x: tensor<8x64xf16>):
  %unit = tile.constant 1 : i64
  %zero = tile.constant 0 : i32
  %one = tile.constant 1 : i32
  %four = tile.constant 4 : i32
  %eight = tile.constant 8 : i32
  %rows = tile.program_id() <axis = 0> : i32
  %d = tile.describe(%p, %rows, %n, %pitch, %unit) : !tile.descriptor<tensor<8x64xf16>>
  %steps = tile.map mul(%count, %four) : i32
  %last = tile.map sub(%count, %one) : i32
  scf.for %j = %zero to %steps step %one : i32 {
    %done = tile.map div(%j, %four) : i32
    %tile = tile.map sub(%last, %done) : i32
    %row = tile.map mul(%tile, %eight) : i32
    tile.store_box(%d, %x, %row, %n)
  }
}

// -----

// Otherwise such a size is kept by masking pointers, and a combining store becomes an atomic.
// CHECK-LABEL: tile.kernel ragged
// CHECK-NOT:  tile.describe
// CHECK:      tile.map lt(%{{.*}}, %rows)
// CHECK:      %[[X:.*]] = tile.load(%[[POINTERS:.*]], %[[MASK:.*]], %{{.*}}) : tensor<8x64xf16>
// CHECK-NEXT: tile.store(%[[POINTERS]], %[[X]], %[[MASK]])
// CHECK-NEXT: tile.atomic add(%[[POINTERS]], %[[X]], %[[MASK]])
// REMARK-NEXT: declined: a size varies by program and a box may start before 0, so pointers are used
tile.kernel ragged() {
^bb0(%p: !tile.ptr<f16>, %n: i32, %pitch: i64, %i: i32):
  %one = tile.constant 1 : i64
  %rows = tile.program_id() <axis = 0> : i32
  %d = tile.describe(%p, %rows, %n, %pitch, %one) : !tile.descriptor<tensor<8x64xf16>>
  %x = tile.load_box(%d, %i, %i) : tensor<8x64xf16>
  tile.store_box(%d, %x, %i, %i)
  tile.store_box add(%d, %x, %i, %i)
}

// -----

// The host cannot know which of two tensors a program will choose.
// CHECK-LABEL: tile.kernel chosen_base
// CHECK-NOT:  tile.describe
// CHECK:      tile.assume(%base) <divisor = 16>
// CHECK:      tile.store(%{{.*}}, %x, %{{.*}})
// REMARK-NEXT: declined: the base is no offset from one argument, so pointers are used
tile.kernel chosen_base() {
^bb0(%p: !tile.ptr<f16>, %q: !tile.ptr<f16>, %which: i1, %n: i32, %pitch: i64, %i: i32, %x: tensor<8x64xf16>):
  %one = tile.constant 1 : i64
  %base = tile.map select(%which, %p, %q) : !tile.ptr<f16>
  %d = tile.describe(%base, %n, %n, %pitch, %one) : !tile.descriptor<tensor<8x64xf16>>
  tile.store_box(%d, %x, %i, %i)
}

// -----

// Nor can it know a stride that varies by program.
// CHECK-LABEL: tile.kernel moving_stride
// CHECK-NOT:  tile.describe
// CHECK:      tile.store(%{{.*}}, %x, %{{.*}})
// REMARK-NEXT: declined: the host cannot work out the sizes and strides, so pointers are used
tile.kernel moving_stride() {
^bb0(%p: !tile.ptr<f16>, %n: i32, %x: tensor<8x64xf16>):
  %one = tile.constant 1 : i64
  %id = tile.program_id() <axis = 0> : i32
  %pitch = tile.map cast(%id) : i64
  %d = tile.describe(%p, %n, %n, %pitch, %one) : !tile.descriptor<tensor<8x64xf16>>
  tile.store_box(%d, %x, %n, %n)
}
