// RUN: attncc-opt %s -p attn-separate-usual-steps --split-input-file --remarks > %t
// RUN: filecheck %s < %t && filecheck %s --check-prefix=REMARK < %t

// Any step is followed by a loop of usual ones. Each works out, under its matmuls, whether the next is usual.
// CHECK-LABEL: tile.kernel foreseen
// CHECK:      scf.while
// CHECK:        hw.mma(
// CHECK:        %[[USUAL:usual\w*]] = tile.map and(
// CHECK-NEXT:   hw.mma_wait
// CHECK:        scf.if
// CHECK:        scf.while (%{{\w+}} = %[[USUAL]],
// CHECK-NOT:      scf.if
// CHECK:          %[[NEXT:usual\w*]] = tile.map and(
// CHECK-NEXT:     %[[S:.*]] = hw.mma_wait
// CHECK-NEXT:     scf.yield %[[NEXT]], %{{\w+}}, %[[S]]
// REMARK: attn-separate-usual-steps: the steps that skip every branch have a loop of their own
!s = tensor<64x64xf32>
!slot = !pipe.slot<tensor<64x64xf16>>
tile.kernel foreseen() {
^bb0(%a: !slot, %start: !s, %out: !tile.descriptor<!s>, %n: i32, %edge: i32):
  pipe.role consumer0() <warps = 4> {
    %zero = tile.constant 0 : i32
    %one = tile.constant 1 : i32
    %total = scf.for %j = %zero to %n step %one iter_args(%sum = %start) -> (!s) : i32 {
      %first = hw.mma(%a, %a, %sum) : !hw.future<!s>
      %second = hw.mma(%a, %a, %first) : !hw.future<!s>
      %third = hw.mma(%a, %a, %second) : !hw.future<!s>
      %s = hw.mma_wait(%third) <pending = 0> : !s
      %whole = tile.map ge(%j, %edge) : i1
      %next = scf.if %whole -> (!s) {
        scf.yield %s : !s
      } else {
        %masked = tile.map mul(%s, %s) : !s
        scf.yield %masked : !s
      }
      scf.yield %next : !s
    }
    tile.store_box(%out, %total, %zero, %zero)
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}

// -----

// What is loaded to tell is loaded once for each step, and never for one that does not exist.
// CHECK-LABEL: tile.kernel by_flags
// CHECK:      %[[FIRST:\w+]] = scf.if
// CHECK:        tile.load(
// CHECK:      scf.while (%{{\w+}} = %zero, %[[FLAG:\w+]] = %[[FIRST]],
// CHECK-NOT:    tile.load(
// CHECK:        hw.mma(
// CHECK:        %[[INDEX:\w+]] = tile.map min(
// CHECK:        %[[PLACE:\w+]] = tile.map offset(%flags, %[[INDEX]])
// CHECK-NEXT:   tile.load(%[[PLACE]],
// CHECK:        hw.mma_wait
// CHECK-NOT:    tile.load(
// CHECK:        scf.while
!s = tensor<64x64xf32>
!slot = !pipe.slot<tensor<64x64xf16>>
tile.kernel by_flags() {
^bb0(%a: !slot, %start: !s, %out: !tile.descriptor<!s>, %n: i32, %flags: !tile.ptr<i32>):
  pipe.role consumer0() <warps = 4> {
    %zero = tile.constant 0 : i32
    %one = tile.constant 1 : i32
    %on = tile.constant 1 : i1
    %total = scf.for %j = %zero to %n step %one iter_args(%sum = %start) -> (!s) : i32 {
      %first = hw.mma(%a, %a, %sum) : !hw.future<!s>
      %second = hw.mma(%a, %a, %first) : !hw.future<!s>
      %third = hw.mma(%a, %a, %second) : !hw.future<!s>
      %s = hw.mma_wait(%third) <pending = 0> : !s
      %place = tile.map offset(%flags, %j) : !tile.ptr<i32>
      %flag = tile.load(%place, %on, %zero) : i32
      %whole = tile.map eq(%flag, %zero) : i1
      %next = scf.if %whole -> (!s) {
        scf.yield %s : !s
      } else {
        %masked = tile.map mul(%s, %s) : !s
        scf.yield %masked : !s
      }
      scf.yield %next : !s
    }
    tile.store_box(%out, %total, %zero, %zero)
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}

// -----

// A branch on a step's own results cannot be foreseen.
// CHECK-LABEL: tile.kernel by_results
// CHECK-NOT:  scf.while
// CHECK:      scf.for
// REMARK-NEXT: declined: this branch cannot be foreseen
!s = tensor<64x64xf32>
!slot = !pipe.slot<tensor<64x64xf16>>
tile.kernel by_results() {
^bb0(%a: !slot, %start: !s, %out: !tile.descriptor<!s>, %n: i32, %edge: i32):
  pipe.role consumer0() <warps = 4> {
    %zero = tile.constant 0 : i32
    %one = tile.constant 1 : i32
    %total = scf.for %j = %zero to %n step %one iter_args(%sum = %start) -> (!s) : i32 {
      %first = hw.mma(%a, %a, %sum) : !hw.future<!s>
      %second = hw.mma(%a, %a, %first) : !hw.future<!s>
      %third = hw.mma(%a, %a, %second) : !hw.future<!s>
      %s = hw.mma_wait(%third) <pending = 0> : !s
      %limit = tile.constant 8.0 : f32
      %whole = attn.any_above(%s, %limit) : i1
      %next = scf.if %whole -> (!s) {
        scf.yield %s : !s
      } else {
        %masked = tile.map mul(%s, %s) : !s
        scf.yield %masked : !s
      }
      scf.yield %next : !s
    }
    tile.store_box(%out, %total, %zero, %zero)
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}

// -----

// Nor can one on what the loop carries.
// CHECK-LABEL: tile.kernel by_carried
// CHECK-NOT:  scf.while
// CHECK:      scf.for
!s = tensor<64x64xf32>
!slot = !pipe.slot<tensor<64x64xf16>>
tile.kernel by_carried() {
^bb0(%a: !slot, %start: !s, %out: !tile.descriptor<!s>, %n: i32, %edge: i32):
  pipe.role consumer0() <warps = 4> {
    %zero = tile.constant 0 : i32
    %one = tile.constant 1 : i32
    %total, %last = scf.for %j = %zero to %n step %one iter_args(%sum = %start, %before = %edge) -> (!s, i32) : i32 {
      %first = hw.mma(%a, %a, %sum) : !hw.future<!s>
      %second = hw.mma(%a, %a, %first) : !hw.future<!s>
      %third = hw.mma(%a, %a, %second) : !hw.future<!s>
      %s = hw.mma_wait(%third) <pending = 0> : !s
      %whole = tile.map lt(%before, %edge) : i1
      %next = scf.if %whole -> (!s) {
        scf.yield %s : !s
      } else {
        %masked = tile.map mul(%s, %s) : !s
        scf.yield %masked : !s
      }
      scf.yield %next, %j : !s, i32
    }
    tile.store_box(%out, %total, %zero, %zero)
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}

// -----

// A factor that may be 1 is worth a loop, though it is carried, and a branch must stay.
// CHECK-LABEL: tile.kernel by_factor
// CHECK:      scf.while
// CHECK:        tile.map mul(%{{.*}}) : tensor<64x64xf32>
// CHECK:        tile.map eq(%chosen
// CHECK:        scf.while
// CHECK-NOT:      tile.map mul(%{{.*}}) : tensor<64x64xf32>
// CHECK:          scf.if
// CHECK:          tile.map eq(%chosen
!s = tensor<64x64xf32>
!slot = !pipe.slot<tensor<64x64xf16>>
tile.kernel by_factor() {
^bb0(%a: !slot, %start: !s, %out: !tile.descriptor<!s>, %n: i32, %edge: i32, %other: f32, %is_odd: i1):
  pipe.role consumer0() <warps = 4> {
    %zero = tile.constant 0 : i32
    %one = tile.constant 1 : i32
    %idle = tile.constant 1.0 : f32
    %first = tile.map select(%is_odd, %other, %idle) : f32
    %total, %last = scf.for %j = %zero to %n step %one iter_args(%sum = %start, %factor = %first) -> (!s, f32) : i32 {
      %issued = hw.mma(%a, %a, %sum) : !hw.future<!s>
      %s = hw.mma_wait(%issued) <pending = 0> : !s
      %scaled = tile.map mul(%s, %factor) : !s
      %is_large = attn.any_above(%scaled, %other) : i1
      %next = scf.if %is_large -> (!s) {
        %doubled = tile.map add(%scaled, %scaled) : !s
        scf.yield %doubled : !s
      } else {
        scf.yield %scaled : !s
      }
      %is_early = tile.map lt(%j, %edge) : i1
      %chosen = tile.map select(%is_early, %other, %idle) : f32
      scf.yield %next, %chosen : !s, f32
    }
    tile.store_box(%out, %total, %zero, %zero)
  }
  pipe.role producer() <warps = 1> {
  ^bb0:
  }
}
