// What the host passes to the sm90 forward kernel at each launch.
#pragma once

#include "attention/band.h"
#include "attention/dropout.h"
#include "attention/forward_config.h"
#include "attention/sequence.h"
#include "attention/tile_order.h"
#include "tile/row_window.h"
#include "tile/tensor_map.h"

namespace treadle::attention {

/// A value for each batch entry and head, of any float type, or none.
struct HeadValues {
  const void* data;
  i64 batch_stride, head_stride;
  Scalar type;
};

struct Bias {
  const void* data;
  i64 batch_stride, head_stride, row_stride, key_stride;
  /// Each even key and the next can be read as one aligned value.
  bool paired;
};

struct ScoreParameters {
  /// Raw scores are multiplied by `before_cap` on their way into tanh, and then by `scale` if the
  /// configuration scales early. `to_log2` brings the result into base 2.
  float before_cap, scale, to_log2;
  Bias bias;
  HeadValues alibi_slopes, sinks;
  DropoutParameters dropout;
  i32 heads;
};

struct TensorRows {
  /// Elements. The batch stride is unused where lengths are on the device.
  i64 batch_stride, head_stride;
  tile::RowWindow window;
};

struct ForwardParameters {
  tile::TensorMap q_map, k_map, v_map, output_map;
  TensorRows q, k, v, output, lse;
  void* output_data;
  /// Null if not wanted.
  float* lse_data;

  Band band;
  ScoreParameters score;

  /// Row r of a tile is token r >> pack_shift of one of 1 << pack_shift consecutive heads.
  i32 pack_shift;
  /// Query heads to each head of K and of V.
  u32 heads_per_k, heads_per_v;
  /// Blocks that share a tile's K and V: 1 or 2.
  i32 cluster;
  TileShape shape;

  /// Where lengths are on the host.
  i32 q_length, kv_length;
  TileGrid grid;
  /// Where they are on the device.
  SequenceTable table;
};

}  // namespace treadle::attention
