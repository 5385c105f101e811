// The instructions of one warp or thread. Results are 32-bit words, a fixed number for each thread.
#include "tile/ptx/copy.cuh"
#include "tile/ptx/math.cuh"
#include "tile/ptx/matrix.cuh"
#include "tile/ptx/mbarrier.cuh"
#include "tile/ptx/mma.cuh"
#include "tile/ptx/thread.cuh"
#include "tile/ptx/transpose.cuh"

using namespace treadle::tile;

template <class T>
__forceinline__ const T* own_input(const Parameters& p, int count) {
  return static_cast<const T*>(p.inputs[0]) + thread_index() * count;
}
template <class T>
__forceinline__ T* own_output(const Parameters& p, int count, int which = 0) {
  return static_cast<T*>(p.outputs[which]) + thread_index() * count;
}
__forceinline__ u32* own_shared(int count) {
  return reinterpret_cast<u32*>(shared_memory()) + thread_index() * count;
}

template <class Element>
__forceinline__ void work_on_pairs(const Parameters& p) {
  const u32* const in = own_input<u32>(p, 3);
  *own_output<u32>(p, 1) = multiply_add_pairs<Element>(in[0], in[1], in[2]);
  *own_output<u32>(p, 1, 1) = select_bits(0xff00f0c3, in[0], in[1]);
}

__forceinline__ void shuffle_and_vote(const Parameters& p) {
  using treadle::tile::ballot;  // CUDA has a global one too.
  const int thread = thread_index();
  u32* out = own_output<u32>(p, 6);
  out[0] = shuffle(thread, 31 - thread % 32);
  out[1] = static_cast<u32>(shuffle_xor(static_cast<float>(thread), 5));
  out[2] = ballot(thread % 3 == 0);
  out[3] = any_lane(thread == 40);
  out[4] = count_set_bits(ballot(elect_one()));
  out[5] = ballot(elect_one()) == ballot(elect_one());
}

/// Each thread draws a ticket in its block and one in the grid.
__forceinline__ void atomics(const Parameters& p) {
  int* counter = reinterpret_cast<int*>(shared_memory());
  if (thread_index() == 0) *counter = 0;
  sync_block();
  int* tickets = static_cast<int*>(p.outputs[0]);
  tickets[block_index() * p.count + atomic_add(counter, 1)] =
      atomic_add(static_cast<int*>(p.outputs[1]), 1);
}

__forceinline__ void accumulate(const Parameters& p) {
  const int term = *own_input<int>(p, 1);
  atomic_accumulate(static_cast<float*>(p.outputs[0]), static_cast<float>(term) / 4);
  atomic_accumulate(static_cast<u64*>(p.outputs[1]), static_cast<u64>(term * i64{0x7fffffff}));
}

__forceinline__ void store_if(const Parameters& p) {
  const u32 thread = thread_index();
  store_global_if(thread % 3 == 0, own_output<u32>(p, 2), thread, ~thread);
  store_global_if(p.count != 0, nullptr, 0, 0);  // An unwanted store needs no valid address.
}

template <class Element>
__forceinline__ void round_and_widen(const Parameters& p) {
  const u32 pair = pack<Element>(*own_input<float>(p, 1), 1.0F);
  *own_output<u32>(p, 1) = pair;
  *own_output<float>(p, 1, 1) = to_float(Element{static_cast<u16>(pair)});
}

__forceinline__ void widen_float8(const Parameters& p) {
  const u16 pair = *own_input<u16>(p, 1);
  *own_output<u32>(p, 1, 0) = to_float16_pair<Float8E4M3>(pair);
  *own_output<u32>(p, 1, 1) = to_float16_pair<Float8E5M2>(pair);
}

__forceinline__ void round_to_float8(const Parameters& p) {
  const float low = *own_input<float>(p, 1);
  *own_output<u16>(p, 1, 0) = pack_float8<Float8E4M3>(low, 1.0F);
  *own_output<u16>(p, 1, 1) = pack_float8<Float8E5M2>(low, 1.0F);
}

__forceinline__ void arithmetic(const Parameters& p) {
  const float x = *own_input<float>(p, 1);
  float* out = own_output<float>(p, 7);
  out[0] = fast_exp2(x);
  out[1] = fast_log2(absolute(x));
  out[2] = fast_reciprocal(x);
  out[3] = fast_tanh(x);
  out[4] = maximum(x, float_from_bits(0x7fffffff));
  out[5] = maximum(float_from_bits(0x7fffffff), x);
  out[6] = multiply_add(x, x, -1.0F);
  u32* bits = own_output<u32>(p, 2, 1);
  bits[0] = count_leading_zeros(thread_index());
  bits[1] = multiply_high(0xc0000000, thread_index());
}

/// Lane l names row 31 - l of shared memory, so that addresses are seen to matter.
__forceinline__ u32 matrix_row() {
  return shared_address(shared_memory()) + 16 * (31 - thread_index());
}

__forceinline__ void load_fragments(const Parameters& p) {
  for (int i = 0; i < 4; ++i) own_shared(4)[i] = own_input<u32>(p, 4)[i];
  sync_warp();
  load_matrices(own_output<u32>(p, 4, 0), matrix_row());
  load_matrices_transposed(own_output<u32>(p, 4, 1), matrix_row());
}

__forceinline__ void store_fragments(const Parameters& p) {
  store_matrices(matrix_row(), own_input<u32>(p, 4));
  sync_warp();
  for (int i = 0; i < 4; ++i) own_output<u32>(p, 4)[i] = own_shared(4)[i];
}

__forceinline__ void transpose_fragments(const Parameters& p) {
  for (int i = 0; i < 4; ++i) own_output<u32>(p, 4)[i] = transpose_matrix(own_input<u32>(p, 4)[i]);
}

template <class Element>
__forceinline__ void multiply(const Parameters& p) {
  mma<Element>(own_output<float>(p, 4), own_input<u32>(p, 6), own_input<u32>(p, 6) + 4);
}

/// Each pair of signednesses adds to four sums of its own.
__forceinline__ void multiply_bytes(const Parameters& p) {
  const u32* const a = own_input<u32>(p, 6);
  int* const sums = own_output<int>(p, 16);
  mma_bytes<false, false>(sums, a, a + 4);
  mma_bytes<false, true>(sums + 4, a, a + 4);
  mma_bytes<true, false>(sums + 8, a, a + 4);
  mma_bytes<true, true>(sums + 12, a, a + 4);
}

/// Each thread copies 8 words in four pieces, with zeros for words 3 and 7.
__forceinline__ void copy_in_pieces(const Parameters& p) {
  const u32* from = own_input<u32>(p, 8);
  const u32 to = shared_address(own_shared(8));
  copy_async<16>(to, from, 12);
  copy_commit();
  copy_async<8>(to + 16, from + 4);
  copy_async<4>(to + 24, from + 6);
  copy_async<4>(to + 28, from + 7, 0);
  copy_commit();
}

__forceinline__ void copy_in_groups(const Parameters& p) {
  copy_in_pieces(p);
  copy_wait<1>();
  for (int i = 0; i < 4; ++i) own_output<u32>(p, 8)[i] = own_shared(8)[i];
  copy_wait<0>();
  for (int i = 4; i < 8; ++i) own_output<u32>(p, 8)[i] = own_shared(8)[i];
}

/// Each thread writes out what a thread of the other warp copied.
__forceinline__ void copy_to_barrier(const Parameters& p) {
  const u32 barrier = shared_address(shared_memory()) + 64 * 32;
  if (thread_index() == 0) mbarrier_init(barrier, 64);
  sync_block();
  copy_in_pieces(p);
  mbarrier_arrive_after_copies(barrier);
  mbarrier_wait(barrier, 0);
  for (int i = 0; i < 8; ++i) {
    const int word = (thread_index() ^ 32) * 8 + i;
    static_cast<u32*>(p.outputs[0])[word] = reinterpret_cast<u32*>(shared_memory())[word];
  }
}

extern "C" __global__ void test(const __grid_constant__ Parameters p) {
  switch (p.action) {
    case Action::kShuffleAndVote:
      return shuffle_and_vote(p);
    case Action::kWarpSum:
      *own_output<u32>(p, 1) = warp_sum(*own_input<u32>(p, 1));
      return;
    case Action::kWarpMaximum:
      *own_output<u32>(p, 1) = warp_maximum(*own_input<u32>(p, 1));
      return;
    case Action::kAtomics:
      return atomics(p);
    case Action::kAccumulate:
      return accumulate(p);
    case Action::kMaximum:
      return atomic_maximum(static_cast<u32*>(p.outputs[0]) + thread_index() % 2,
                            *own_input<u32>(p, 1));
    case Action::kStoreIf:
      return store_if(p);
    case Action::kRound:
      return p.bfloat16 ? round_and_widen<BFloat16>(p) : round_and_widen<Float16>(p);
    case Action::kWidenFloat8:
      return widen_float8(p);
    case Action::kRoundToFloat8:
      return round_to_float8(p);
    case Action::kPickBytes:
      *own_output<u32>(p, 1) = pick_bytes(0x83a2c1e0, 0xf7d6b594, *own_input<u32>(p, 1));
      return;
    case Action::kWorkOnPairs:
      return p.bfloat16 ? work_on_pairs<BFloat16>(p) : work_on_pairs<Float16>(p);
    case Action::kArithmetic:
      return arithmetic(p);
    case Action::kLoadMatrices:
      return load_fragments(p);
    case Action::kStoreMatrices:
      return store_fragments(p);
    case Action::kTransposeMatrices:
      return transpose_fragments(p);
    case Action::kMma:
      return p.bfloat16 ? multiply<BFloat16>(p) : multiply<Float16>(p);
    case Action::kMmaTf32:
      return mma_tf32(own_output<float>(p, 4), own_input<u32>(p, 6), own_input<u32>(p, 6) + 4);
    case Action::kMmaBytes:
      return multiply_bytes(p);
    case Action::kCopyInGroups:
      return copy_in_groups(p);
    default:
      return copy_to_barrier(p);
  }
}
