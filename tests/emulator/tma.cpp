// TMA. Addresses are checked when a copy is issued, so that a report can name the warp; the data
// moves later.
#include <algorithm>
#include <cstring>

#include "counters.h"
#include "fault.h"
#include "grid.h"
#include "numbers.h"
#include "tensor_map.h"

namespace treadle::emulator {
namespace {

/// The part of one row of a box that is within the map's extents.
struct Row {
  u64 address = 0;
  /// In the box, taken as dense and unswizzled.
  u32 offset = 0;
  u32 bytes = 0;
};

struct Box {
  Format format;
  u32 swizzle;
  u32 bytes;
  std::vector<Row> rows;
  u64 base;
};

using Bytes = std::vector<u8>;

Box locate(const void* encoded, const int* at) {
  const TensorMap map = decode_tensor_map(encoded);
  if (map.mark != TensorMap::kMark) fail("a tiled TMA copy uses an im2col map");
  if (map.rank != kMaxRank) fail("a TMA copy of rank 5 uses a tensor map of rank ", int{map.rank});
  const long long element_bytes = bytes_of(map.format);
  if (at[0] * element_bytes % kChunkBytes != 0) {
    fail("a TMA box is misaligned: its inner coordinate ", at[0], " is not a multiple of 16 bytes");
  }
  const u32 row_bytes = map.box[0] * bytes_of(map.format);
  const u32 row_count = u32{map.box[1]} * map.box[2] * map.box[3] * map.box[4];
  Box box = {map.format, map.swizzle, row_count * row_bytes, {}, map.base};

  const long long begin = std::max(at[0], 0);
  const long long end = std::min(0LL + at[0] + map.box[0], static_cast<long long>(map.extents[0]));
  for (u32 row = 0; row < row_count && begin < end; ++row) {
    u64 address = map.base + begin * element_bytes;
    bool is_inside = true;
    for (u32 i = 1, rest = row; i < kMaxRank; rest /= map.box[i++]) {
      const auto coordinate = static_cast<u64>(0LL + at[i] + rest % map.box[i]);
      is_inside = is_inside && coordinate < map.extents[i];
      address += coordinate * map.strides[i];
    }
    if (is_inside) {
      box.rows.push_back({address,
                          row * row_bytes + static_cast<u32>((begin - at[0]) * element_bytes),
                          static_cast<u32>((end - begin) * element_bytes)});
    }
  }
  return box;
}

/// Walks the windows from the one at `at`: along the rows of the corners' box, and on into the next
/// image. Each gives the pixel that lies `offsets` further.
Box locate_pixels(const TensorMap& map, int rank, const int* at, const int* offsets) {
  if (map.mark != TensorMap::kIm2colMark || map.rank != rank + 2) {
    fail("an im2col load of rank ", rank + 2, " uses another kind of map");
  }
  const long long element_bytes = bytes_of(map.format);
  if (at[0] < 0 || at[0] * element_bytes % kChunkBytes != 0) {
    fail("an im2col load starts at channel ", at[0], ", not at a multiple of 16 bytes");
  }
  const auto extent = [&map](int i) { return static_cast<long long>(map.extents[i]); };
  const auto is_past = [&](int i, long long x) { return x >= extent(i + 1) + map.upper_corner[i]; };
  for (int i = 0; i < rank; ++i) {
    if (at[i + 1] < map.lower_corner[i] || is_past(i, at[i + 1]) || offsets[i] < 0 ||
        offsets[i] >> im2col_bits(map.rank) != 0) {
      fail("an im2col load is at ", at[i + 1], " with offset ", offsets[i], ", out of range");
    }
  }
  const u32 row_bytes = map.box[0] * bytes_of(map.format);
  const long long channels = std::min<long long>(map.box[0], extent(0) - at[0]);
  Box box = {map.format, map.swizzle, map.box.back() * row_bytes, {}, map.base};
  std::vector<long long> place(at + 1, at + rank + 2);
  for (u32 row = 0; row < map.box.back() && channels > 0; ++row) {
    u64 address = map.base + at[0] * element_bytes;
    bool is_inside = true;
    for (int i = 0; i <= rank; ++i) {
      const long long coordinate = place[i] + (i < rank ? offsets[i] : 0);
      is_inside = is_inside && coordinate >= 0 && coordinate < extent(i + 1);
      address += coordinate * map.strides[i + 1];
    }
    if (is_inside) {
      box.rows.push_back({address, row * row_bytes, static_cast<u32>(channels * element_bytes)});
    }
    int i = 0;
    for (; i < rank && is_past(i, place[i] += map.box[i + 1]); ++i) place[i] = map.lower_corner[i];
    if (i == rank) ++place[rank];
  }
  return box;
}

Box locate_in_tensors(const void* map, const int* at, const char* what) {
  Box box = locate(map, at);
  try {
    for (const Row& row : box.rows) grid().global_memory().check(row.address, row.bytes, what);
  } catch (const Fault& fault) {
    fail(fault.what(), "; the box starts at (", at[0], ", ", at[1], ", ", at[2], ", ", at[3], ", ",
         at[4], ")");
  }
  counters.tma_bytes += box.bytes;
  return box;
}

u32 shared_offset(const Box& box, u32 address, const char* what) {
  return this_block().offset_of(address, std::max(128U, 8 * box.swizzle), what);
}

void hold(SharedMemory& shared, const Box& box, u32 offset, Holder holder) {
  for (u32 i = 0; i < box.bytes; i += kChunkBytes) {
    shared.hold(swizzled(offset + i, box.swizzle), holder);
  }
}

void land_load(const Box& box, Block& block, u32 offset, u32 barrier) {
  Bytes dense(box.bytes);
  for (const Row& row : box.rows) {
    std::memcpy(&dense[row.offset], pointer_to(row.address), row.bytes);
  }
  for (u32 i = 0; box.format == Format::kTf32 && i < box.bytes; i += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, &dense[i], sizeof value);
    value = nearest_tf32(value);
    std::memcpy(&dense[i], &value, sizeof value);
  }
  for (u32 i = 0; i < box.bytes; i += kChunkBytes) {
    const u32 chunk = swizzled(offset + i, box.swizzle);
    std::memcpy(block.shared.at(chunk), &dense[i], kChunkBytes);
    block.shared.release(chunk, Holder::kTmaLoad);
  }
  --block.tma_loads_in_flight;
  count_landed_bytes(block, barrier, static_cast<int>(box.bytes));
}

void start_load(const Box& box, Block& block, u32 destination, u32 barrier_address) {
  if (box.rows.size() * (box.rows.empty() ? 0 : box.rows[0].bytes) < box.bytes) {
    grid().global_memory().check(box.base, kChunkBytes,
                                 "a TMA load, whose fill touches the map's base,");
  }
  const u32 offset = shared_offset(box, destination, "a TMA load");
  const u32 barrier = this_block().offset_of(barrier_address, sizeof(u64), "an mbarrier");
  mbarrier_at(block, barrier);
  hold(block.shared, box, offset, Holder::kTmaLoad);
  ++block.tma_loads_in_flight;
  grid().defer([box, &block, offset, barrier] { land_load(box, block, offset, barrier); });
}

void start_multicast(const Box& box, u32 destination, u32 barrier, u16 blocks) {
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) != 0) {
      start_load(box, this_block().peer(rank, "a TMA multicast"), destination, barrier);
    }
  }
}

template <class T, class Add>
void add_elements(u8* target, const u8* source, u32 bytes, Add add) {
  for (u32 i = 0; i < bytes; i += sizeof(T)) {
    T sum;
    T term;
    std::memcpy(&sum, target + i, sizeof(T));
    std::memcpy(&term, source + i, sizeof(T));
    sum = add(sum, term);
    std::memcpy(target + i, &sum, sizeof(T));
  }
}

void land_store(const Box& box, const Bytes& dense, bool add) {
  for (const Row& row : box.rows) {
    u8* target = pointer_to(row.address);
    const u8* source = &dense[row.offset];
    if (!add) {
      std::memcpy(target, source, row.bytes);
    } else if (box.format == Format::kFloat32) {
      add_elements<float>(target, source, row.bytes, std::plus<>());
    } else {
      add_elements<u16>(target, source, row.bytes, [&](u16 a, u16 b) {
        return narrow(box.format, widen(box.format, a) + widen(box.format, b));
      });
    }
  }
}

}  // namespace

void check_tensor_map(const void* map) { decode_tensor_map(map); }

void tma_prefetch(const void* map, const int* at) { locate(map, at); }

void tma_load(u32 destination, const void* map, const int* at, u32 barrier) {
  start_load(locate_in_tensors(map, at, "a TMA load"), this_block(), destination, barrier);
}

void tma_multicast(u32 destination, const void* map, const int* at, u32 barrier, u16 blocks) {
  start_multicast(locate_in_tensors(map, at, "a TMA load"), destination, barrier, blocks);
}

void tma_load_pixels(u32 destination, const void* map, int rank, const int* at, const int* offsets,
                     u32 barrier, u16 blocks) {
  const Box box = locate_pixels(decode_tensor_map(map), rank, at, offsets);
  for (const Row& row : box.rows) {
    grid().global_memory().check(row.address, row.bytes, "an im2col load");
  }
  counters.tma_bytes += box.bytes;
  if (blocks == 0) start_load(box, this_block(), destination, barrier);
  start_multicast(box, destination, barrier, blocks);
}

void tma_store(const void* map, const int* at, u32 source, bool add) {
  if (*std::min_element(at, at + kMaxRank) < 0) fail("a TMA store has a negative coordinate");
  const Box box = locate_in_tensors(map, at, "a TMA store");
  const u32 offset = shared_offset(box, source, "a TMA store");
  SharedMemory& shared = this_block().shared;
  hold(shared, box, offset, Holder::kTmaStore);

  // A wait covers only the read. Global memory changes later still.
  this_thread().tma_stores.issue([box, &shared, offset, add] {
    Bytes dense(box.bytes);
    for (u32 i = 0; i < box.bytes; i += kChunkBytes) {
      const u32 chunk = swizzled(offset + i, box.swizzle);
      std::memcpy(&dense[i], shared.at(chunk), kChunkBytes);
      shared.release(chunk, Holder::kTmaStore);
    }
    grid().defer([box, dense = std::move(dense), add] { land_store(box, dense, add); });
  });
}

void fence_async_shared() {
  const Thread& thread = this_thread();
  // Late, so that a release which does not wait for this fence lets TMA in first.
  if (thread.block->shared.has_unfenced_reads(thread.index)) grid().stall();
  thread.block->shared.fence(thread.index);
}

void tma_store_commit() { this_thread().tma_stores.groups.commit(); }

void tma_store_wait_read(int pending) {
  CopyQueue& stores = this_thread().tma_stores;
  stores.wait_for(stores.groups.await(pending), "its TMA stores");
}

}  // namespace treadle::emulator
