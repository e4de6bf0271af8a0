// RUN: attncc-opt %s -p 'attn-assign-roles{consumers=1},attn-orient-operands' --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// K has its depth last, and is used where it lands. V is copied, and its slot is free before the matmul.
// CHECK-LABEL: tile.kernel loaded
// CHECK:      %[[TURNED:.*]] = pipe.channel() <column_major
// CHECK:      %[[K:k.*]] = pipe.get
// CHECK:      %[[S:.*]] = tile.dot(%{{.*}}, %[[K]], %acc) <transpose_b>
// CHECK:      %[[V:v.*]] = pipe.get
// CHECK-NEXT: %[[READ:.*]] = pipe.read(%[[V]])
// CHECK-NEXT: pipe.release(%{{.*}}, %[[V]])
// CHECK-NEXT: pipe.put(%[[TURNED]], %[[READ]])
// CHECK-NEXT: %[[COPY:.*]] = pipe.get(%[[TURNED]])
// CHECK-NEXT: tile.dot(%[[S]], %[[COPY]], %acc)
// CHECK-NEXT: pipe.release(%[[TURNED]], %[[COPY]])
// REMARK: declined: the consumer transposes this tile, since its depth is not contiguous
!s = tensor<64x64xf32>
tile.kernel loaded() {
^bb0(%q: !s, %ks: !tile.descriptor<!s>, %vs: !tile.descriptor<!s>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %k = tile.load_box(%ks, %i, %i) : !s
  %s = tile.dot(%q, %k, %acc) <transpose_b> : !s
  %v = tile.load_box(%vs, %i, %i) : !s
  %o = tile.dot(%s, %v, %acc) : !s
  tile.store_box(%out, %o, %i, %i)
} loc("loaded":1:0)

// -----

// Tiles in registers are written once, as the matmul wants them. A left operand of int8 does not stay there.
// CHECK-LABEL: tile.kernel computed
// CHECK-DAG:  %[[LEFT:.*]] = pipe.channel() <held
// CHECK-DAG:  %[[RIGHT:.*]] = pipe.channel() <column_major
// CHECK-NOT:  pipe.read
// CHECK:      pipe.put(%[[RIGHT]], %b)
// CHECK-NOT:  pipe.put(%{{.*}}, %b)
// CHECK:      pipe.put(%[[LEFT]], %a)
!b = tensor<64x64xi8>
!s = tensor<64x64xi32>
tile.kernel computed() {
^bb0(%a: !b, %x: !b, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %b = tile.map xor(%a, %x) : !b
  %s = tile.dot(%a, %b, %acc) : !s
  tile.store_box(%out, %s, %i, %i)
}

// -----

// The tensor cores transpose 16 bits themselves.
// CHECK-LABEL: tile.kernel halves
// CHECK-NOT:  column_major
!h = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel halves() {
^bb0(%p: !h, %vs: !tile.descriptor<!h>, %acc: !s, %out: !tile.descriptor<!s>, %i: i32):
  %v = tile.load_box(%vs, %i, %i) : !h
  %o = tile.dot(%p, %v, %acc) : !s
  tile.store_box(%out, %o, %i, %i)
}
