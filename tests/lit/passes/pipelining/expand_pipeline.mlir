// RUN: attncc-opt %s -p attn-expand-pipeline --split-input-file | filecheck %s

// The late matmul takes the get and the release of its operand with it, and the producer sends that late to match.
// The first step's early part comes before the loop, and the last step's late part after it. Only the loop has a plan.
// CHECK-LABEL: tile.kernel late
// CHECK:      pipe.role consumer0()
// CHECK:        %[[ANY:.*]] = tile.map gt(%n,
// CHECK:        scf.if %[[ANY]]
// CHECK:          pipe.get(%ks)
// CHECK-NEXT:     tile.dot({{.*}}) : tensor
// CHECK:          scf.for
// CHECK:            pipe.get(%vs)
// CHECK-NEXT:       tile.dot({{.*}}) <batch = 0, late>
// CHECK-NEXT:       pipe.release(%vs,
// CHECK-NEXT:       pipe.get(%ks)
// CHECK-NEXT:       tile.dot({{.*}}) <batch = 0>
// CHECK:            scf.yield
// CHECK:          pipe.get(%vs)
// CHECK-NEXT:     tile.dot({{.*}}) : tensor
// CHECK:      pipe.role producer()
// CHECK:        pipe.put_box(%ks,
// CHECK:        scf.for %[[J:\w+]] =
// CHECK:          %[[BEFORE:.*]] = tile.map sub(%[[J]],
// CHECK-NEXT:     pipe.put_box(%ks, %keys, %[[J]],
// CHECK-NEXT:     pipe.put_box(%vs, %keys, %[[BEFORE]],
// CHECK-NEXT:   }
// CHECK:        pipe.put_box(%vs,
!x = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel late() {
^bb0(%keys: !tile.descriptor<!x>, %out: !tile.descriptor<!s>, %n: i32):
  %ks = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!x>
  %vs = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!x>
  pipe.role consumer0() <warps = 4> {
    %zero = tile.constant 0 : i32
    %one = tile.constant 1 : i32
    %nothing = tile.constant 0.0 : f32
    %zeros = tile.broadcast(%nothing) : !s
    %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
      %k = pipe.get(%ks) : !pipe.slot<!x>
      %s = tile.dot(%k, %k, %zeros) <batch = 0> : !s
      pipe.release(%ks, %k)
      %p = tile.map cast(%s) : !x
      %v = pipe.get(%vs) : !pipe.slot<!x>
      %next = tile.dot(%p, %v, %acc) <batch = 0, late> : !s
      pipe.release(%vs, %v)
      scf.yield %next : !s
    } {pipe.loop = 0}
    tile.store_box(%out, %total, %zero, %zero)
  }
  pipe.role producer() <warps = 1> {
    %start = tile.constant 0 : i32
    %by = tile.constant 1 : i32
    scf.for %i = %start to %n step %by : i32 {
      pipe.put_box(%ks, %keys, %i, %start)
      pipe.put_box(%vs, %keys, %i, %by)
    } {pipe.loop = 0}
  }
}

// -----

// Where nothing is late, no loop changes.
// CHECK-LABEL: tile.kernel on_time
// CHECK-NOT:  scf.if
// CHECK:      tile.dot({{.*}}) <batch = 0>
// CHECK:      tile.dot({{.*}}) <batch = 1>
// CHECK-NOT:  scf.if
!x = tensor<64x64xf16>
!s = tensor<64x64xf32>
tile.kernel on_time() {
^bb0(%keys: !tile.descriptor<!x>, %out: !tile.descriptor<!s>, %n: i32):
  %ks = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!x>
  %vs = pipe.channel() <held = 1, readers = 1> : !pipe.channel<!x>
  pipe.role consumer0() <warps = 4> {
    %zero = tile.constant 0 : i32
    %one = tile.constant 1 : i32
    %nothing = tile.constant 0.0 : f32
    %zeros = tile.broadcast(%nothing) : !s
    %total = scf.for %j = %zero to %n step %one iter_args(%acc = %zeros) -> (!s) : i32 {
      %k = pipe.get(%ks) : !pipe.slot<!x>
      %s = tile.dot(%k, %k, %zeros) <batch = 0> : !s
      pipe.release(%ks, %k)
      %p = tile.map cast(%s) : !x
      %v = pipe.get(%vs) : !pipe.slot<!x>
      %next = tile.dot(%p, %v, %acc) <batch = 1> : !s
      pipe.release(%vs, %v)
      scf.yield %next : !s
    } {pipe.loop = 0}
    tile.store_box(%out, %total, %zero, %zero)
  }
  pipe.role producer() <warps = 1> {
    %start = tile.constant 0 : i32
    %by = tile.constant 1 : i32
    scf.for %i = %start to %n step %by : i32 {
      pipe.put_box(%ks, %keys, %i, %start)
      pipe.put_box(%vs, %keys, %i, %by)
    } {pipe.loop = 0}
  }
}
