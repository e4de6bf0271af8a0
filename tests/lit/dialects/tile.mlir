// RUN: attncc-opt %s | filecheck %s
// RUN: attncc-opt %s --print-op-generic | attncc-opt | filecheck %s

// Parameters may say where they come from, and what divides them.
// CHECK{LITERAL}: tile.kernel parameters() <divisors = [16, 1], sources = [["arg", 0], ["grid", 1]]> {
// CHECK-NEXT: ^bb0(%p: !tile.ptr<f32>, %n: i32):
// CHECK-NEXT: %aligned = tile.assume(%p) <divisor = 16> : !tile.ptr<f32>
// CHECK-NEXT: }
tile.kernel parameters() <divisors = [16, 1], sources = [["arg", 0], ["grid", 1]]> {
^bb0(%p: !tile.ptr<f32>, %n: i32):
  %aligned = tile.assume(%p) <divisor = 16> : !tile.ptr<f32>
}

// Constants print as the shortest text that gives the same value in their type.
// CHECK-LABEL: tile.kernel constants() {
// CHECK-NEXT: %int = tile.constant -7 : i32
// CHECK-NEXT: %wide = tile.constant 1099511627776 : i64
// CHECK-NEXT: %flag = tile.constant 1 : i1
// CHECK-NEXT: %tenth = tile.constant 0.1 : f32
// CHECK-NEXT: %small = tile.constant 1.0e-30 : f32
// CHECK-NEXT: %double = tile.constant 0.1234567890123 : f64
// CHECK-NEXT: %half = tile.constant 0.5 : bf16
// CHECK-NEXT: %zero = tile.constant -0.0 : f32
// CHECK-NEXT: %floor = tile.constant -inf : f32
// CHECK-NEXT: %nan = tile.constant nan : f16
// CHECK-NEXT: }
tile.kernel constants() {
  %int = tile.constant -7 : i32
  %wide = tile.constant 1099511627776 : i64
  %flag = tile.constant 1 : i1
  %tenth = tile.constant 0.1 : f32
  %small = tile.constant 1.0e-30 : f32
  %double = tile.constant 0.1234567890123 : f64
  %half = tile.constant 0.5 : bf16
  %zero = tile.constant -0.0 : f32
  %floor = tile.constant -inf : f32
  %nan = tile.constant nan : f16
}

// CHECK-LABEL: tile.kernel grid() {
// CHECK-NEXT: ^bb0(%queue: !tile.ptr<i32>):
// CHECK-NEXT: %id = tile.program_id() <axis = 0> : i32
// CHECK-NEXT: %count = tile.num_programs() <axis = 2> : i32
// CHECK-NEXT: %ticket = tile.claim(%queue, %count) : i32
// CHECK-NEXT: }
tile.kernel grid() {
^bb0(%queue: !tile.ptr<i32>):
  %id = tile.program_id() <axis = 0> : i32
  %count = tile.num_programs() <axis = 2> : i32
  %ticket = tile.claim(%queue, %count) : i32
}

// Scalars and dimensions of size 1 stretch. A kind that is no identifier is quoted.
// CHECK-LABEL: tile.kernel elementwise() {
// CHECK-NEXT: ^bb0(%x: tensor<4x8xf32>, %column: tensor<4x1xf32>, %scalar: f32, %p: !tile.ptr<f32>):
// CHECK-NEXT: %range = tile.range() : tensor<8xi32>
// CHECK-NEXT: %pointers = tile.map offset(%p, %range) : tensor<8x!tile.ptr<f32>>
// CHECK-NEXT: %less = tile.map lt(%x, %column) : tensor<4x8xi1>
// CHECK-NEXT: %chosen = tile.map select(%less, %x, %scalar) : tensor<4x8xf32>
// CHECK-NEXT: %narrow = tile.map cast(%x) : tensor<4x8xbf16>
// CHECK-NEXT: %tanh = tile.libdevice __nv_tanhf(%x) : tensor<4x8xf32>
// CHECK-NEXT: %fast = tile.assembly "tanh.approx.f32 $0, $1;"(%x) <constraints = "=r,r", pack = 1> : tensor<4x8xf32>
// CHECK-NEXT: }
tile.kernel elementwise() {
^bb0(%x: tensor<4x8xf32>, %column: tensor<4x1xf32>, %scalar: f32, %p: !tile.ptr<f32>):
  %range = tile.range() : tensor<8xi32>
  %pointers = tile.map offset(%p, %range) : tensor<8x!tile.ptr<f32>>
  %less = tile.map lt(%x, %column) : tensor<4x8xi1>
  %chosen = tile.map select(%less, %x, %scalar) : tensor<4x8xf32>
  %narrow = tile.map cast(%x) : tensor<4x8xbf16>
  %tanh = tile.libdevice __nv_tanhf(%x) : tensor<4x8xf32>
  %fast = tile.assembly "tanh.approx.f32 $0, $1;"(%x) <constraints = "=r,r", pack = 1> : tensor<4x8xf32>
}

// CHECK-LABEL: tile.kernel rearrange() {
// CHECK-NEXT: ^bb0(%v: tensor<4xf32>):
// CHECK-NEXT: %column = tile.expand(%v) <axis = 1> : tensor<4x1xf32>
// CHECK-NEXT: %x = tile.broadcast(%column) : tensor<4x8xf32>
// CHECK-NEXT: %flat = tile.reshape(%x) : tensor<32xf32>
// CHECK-NEXT: %turned = tile.permute(%x) <order = [1, 0]> : tensor<8x4xf32>
// CHECK-NEXT: %right = tile.piece(%x) <index = 1> : tensor<4x4xf32>
// CHECK-NEXT: %tall = tile.repeat(%x) : tensor<16x8xf32>
// CHECK-NEXT: %top = tile.first_rows(%x) : tensor<2x8xf32>
// CHECK-NEXT: }
tile.kernel rearrange() {
^bb0(%v: tensor<4xf32>):
  %column = tile.expand(%v) <axis = 1> : tensor<4x1xf32>
  %x = tile.broadcast(%column) : tensor<4x8xf32>
  %flat = tile.reshape(%x) : tensor<32xf32>
  %turned = tile.permute(%x) <order = [1, 0]> : tensor<8x4xf32>
  %right = tile.piece(%x) <index = 1> : tensor<4x4xf32>
  %tall = tile.repeat(%x) : tensor<16x8xf32>
  %top = tile.first_rows(%x) : tensor<2x8xf32>
}

// CHECK-LABEL: tile.kernel reduce() {
// CHECK-NEXT: ^bb0(%x: tensor<4x8xf32>):
// CHECK-NEXT: %peaks = tile.reduce max(%x) <axis = 1> : tensor<4xf32>
// CHECK-NEXT: %total = tile.reduce add(%peaks) <axis = 0> : f32
// CHECK-NEXT: %running = tile.combine scan(%x) <axis = 1> : tensor<4x8xf32> {
// CHECK-NEXT: ^bb0(%a: f32, %b: f32):
// CHECK-NEXT: %sum = tile.map add(%a, %b) : f32
// CHECK-NEXT: tile.combined(%sum)
// CHECK-NEXT: }
// CHECK-NEXT: }
tile.kernel reduce() {
^bb0(%x: tensor<4x8xf32>):
  %peaks = tile.reduce max(%x) <axis = 1> : tensor<4xf32>
  %total = tile.reduce add(%peaks) <axis = 0> : f32
  %running = tile.combine scan(%x) <axis = 1> : tensor<4x8xf32> {
  ^bb0(%a: f32, %b: f32):
    %sum = tile.map add(%a, %b) : f32
    tile.combined(%sum)
  }
}

// CHECK-LABEL: tile.kernel dot() {
// CHECK-NEXT: ^bb0(%a: tensor<4x8xbf16>, %b: tensor<8x4xbf16>, %small: tensor<4x4xf32>, %large: tensor<8x8xf32>):
// CHECK-NEXT: %plain = tile.dot(%a, %b, %small) : tensor<4x4xf32>
// CHECK-NEXT: %turned = tile.dot(%a, %b, %large) <transpose_a, transpose_b> : tensor<8x8xf32>
// CHECK-NEXT: }
tile.kernel dot() {
^bb0(%a: tensor<4x8xbf16>, %b: tensor<8x4xbf16>, %small: tensor<4x4xf32>, %large: tensor<8x8xf32>):
  %plain = tile.dot(%a, %b, %small) : tensor<4x4xf32>
  %turned = tile.dot(%a, %b, %large) <transpose_a, transpose_b> : tensor<8x8xf32>
}

// CHECK-LABEL: tile.kernel pointers() {
// CHECK-NEXT: ^bb0(%p: tensor<8x!tile.ptr<f32>>, %mask: tensor<8xi1>, %other: tensor<8xf32>):
// CHECK-NEXT: %x = tile.load(%p, %mask, %other) : tensor<8xf32>
// CHECK-NEXT: tile.store(%p, %x)
// CHECK-NEXT: tile.store(%p, %x, %mask)
// CHECK-NEXT: tile.sync()
// CHECK-NEXT: tile.assert "all are kept"(%mask)
// CHECK-NEXT: %old = tile.atomic add(%p, %x, %mask) <ordering = "relaxed", scope = "gpu"> : tensor<8xf32>
// CHECK-NEXT: %found = tile.atomic compare_exchange(%p, %x, %old) <ordering = "acquire", scope = "gpu"> : tensor<8xf32>
// CHECK-NEXT: }
tile.kernel pointers() {
^bb0(%p: tensor<8x!tile.ptr<f32>>, %mask: tensor<8xi1>, %other: tensor<8xf32>):
  %x = tile.load(%p, %mask, %other) : tensor<8xf32>
  tile.store(%p, %x)
  tile.store(%p, %x, %mask)
  tile.sync()
  tile.assert "all are kept"(%mask)
  %old = tile.atomic add(%p, %x, %mask) <ordering = "relaxed", scope = "gpu"> : tensor<8xf32>
  %found = tile.atomic compare_exchange(%p, %x, %old) <ordering = "acquire", scope = "gpu"> : tensor<8xf32>
}

// CHECK-LABEL: tile.kernel descriptors() {
// CHECK-NEXT: ^bb0(%p: !tile.ptr<f32>, %n: i32, %stride: i64):
// CHECK-NEXT: %d = tile.describe(%p, %n, %n, %stride, %stride) <pad_nan> : !tile.descriptor<tensor<4x8xf32>>
// CHECK-NEXT: %x = tile.load_box(%d, %n, %n) : tensor<4x8xf32>
// CHECK-NEXT: tile.store_box(%d, %x, %n, %n)
// CHECK-NEXT: tile.store_box add(%d, %x, %n, %n)
// CHECK-NEXT: }
tile.kernel descriptors() {
^bb0(%p: !tile.ptr<f32>, %n: i32, %stride: i64):
  %d = tile.describe(%p, %n, %n, %stride, %stride) <pad_nan> : !tile.descriptor<tensor<4x8xf32>>
  %x = tile.load_box(%d, %n, %n) : tensor<4x8xf32>
  tile.store_box(%d, %x, %n, %n)
  tile.store_box add(%d, %x, %n, %n)
}

// Attributes that are no properties are kept too.
// CHECK-LABEL: tile.kernel attributed() {
// CHECK-NEXT: tile.sync() attributes {note = "kept"}
// CHECK-NEXT: }
tile.kernel attributed() {
  tile.sync() attributes {note = "kept"}
}
