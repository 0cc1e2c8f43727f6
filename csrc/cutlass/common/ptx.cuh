// The instructions that CuTe does not wrap, or not in the form needed here.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>

namespace fp8gemm::ptx {

CUTLASS_DEVICE uint32_t shared_address(void const* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same place in the shared memory of the cluster's block of that rank.
CUTLASS_DEVICE uint32_t in_block(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

CUTLASS_DEVICE void copy_word_async(uint32_t shared, void const* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(shared), "l"(global) : "memory");
}

CUTLASS_DEVICE void copy_vector_async(uint32_t shared, void const* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

// Reads only `valid` bytes, and fills the rest of the 16 with zeros.
CUTLASS_DEVICE void copy_vector_async(uint32_t shared, void const* global, int valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(valid)
               : "memory");
}

// Returns once at most kInFlight of this thread's groups of copies have not landed.
template <int kInFlight>
CUTLASS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

// It is volatile so that the products are not kept, in two registers each, across a loop.
template <int kUnitBytes>
CUTLASS_DEVICE void const* plus_units(void const* base, uint32_t units) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(units), "n"(kUnitBytes));
  return base;
}

// Loads that give `otherwise`, or zeros, unless they are wanted. With a plain `if`, the compiler
// branches around each, and works out its whole address again inside.
template <class Bits>
CUTLASS_DEVICE uint32_t load_if(bool wanted, void const* place, uint32_t otherwise = 0) {
#define FP8GEMM_LOAD(type)                                                               \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global." type " %0, [%2]; }" \
               : "+r"(otherwise)                                                         \
               : "r"(int(wanted)), "l"(place))
  if constexpr (sizeof(Bits) == 1) FP8GEMM_LOAD("u8");
  if constexpr (sizeof(Bits) == 2) FP8GEMM_LOAD("u16");
  if constexpr (sizeof(Bits) == 4) FP8GEMM_LOAD("u32");
#undef FP8GEMM_LOAD
  return otherwise;
}

CUTLASS_DEVICE uint4 stream_if(bool wanted, void const* place) {
  uint4 bits{};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
      : "r"(int(wanted)), "l"(place));
  return bits;
}

// Bits from `set` where the mask is set, and from `clear` elsewhere.
template <uint32_t kMask>
CUTLASS_DEVICE uint32_t select_bits(uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(set), "r"(clear), "n"(kMask));
  return result;
}

// Unlike __byte_perm, it does not clear the fourth bit of each selector first.
CUTLASS_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// By a multiplication, for code that keeps the unit for shifts and logic busy.
CUTLASS_DEVICE uint32_t upper_half(uint32_t value) {
  asm("dp2a.lo.u32.u32 %0, %0, 0x100, 0;" : "+r"(value));
  return value;
}

// The lowest `count` bits, or all of them if that is 32 or more.
CUTLASS_DEVICE uint32_t low_bits(uint32_t value, uint32_t count) {
  asm("szext.clamp.u32 %0, %0, %1;" : "+r"(value) : "r"(count));
  return value;
}

// CuTe's form names the whole cluster as its target, which sm120 can only emulate.
CUTLASS_DEVICE void copy_bulk(void* shared, void const* global, int bytes, uint64_t* barrier) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

// Stores four values in another block's shared memory and counts them on that block's barrier,
// which releases them to the cluster.
CUTLASS_DEVICE void store_remote(uint32_t address, float4 values, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

}  // namespace fp8gemm::ptx
