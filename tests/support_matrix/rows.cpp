#include "rows.h"

namespace treadle::support_matrix {
namespace {

using enum DataType;
using Options = AttentionOptions;

const std::vector kFloats = {kFloat16, kBFloat16, kFloat32, kFloat64};
const std::vector kHalves = {kFloat16, kBFloat16};
const std::vector kFloat8s = {kFloat8E4M3, kFloat8E5M2};
const std::vector kNumbers = {kFloat16,    kBFloat16, kFloat32, kFloat64, kFloat8E4M3,
                              kFloat8E5M2, kInt8,     kUInt8,   kInt32,   kInt64};

struct Shape {
  std::int64_t queries = 256, k_heads = 4, v_heads = 4, qk_size = 64, v_size = 64;
};

/// Both passes, unless `backward` is false.
Tensor attention(Probe& p, const Options& options = {}, Shape s = {}, bool backward = true) {
  const Tensor q = p.input({2, 4, s.queries, s.qk_size});
  const Tensor k = p.input({2, s.k_heads, 256, s.qk_size});
  const Tensor v = p.input({2, s.v_heads, 256, s.v_size});
  const auto [output, lse] = p.graph.attention(q, k, v, options);
  if (!backward) return output;
  const AttentionGradients gradients = p.graph.attention_backward(
      {q, k, v, output, lse, p.input({2, 4, s.queries, s.v_size})}, options);
  for (const auto& gradient : {gradients.bias, gradients.sinks}) {
    if (gradient) p.graph.output(*gradient);
  }
  return gradients.q;
}

Tensor cached(Probe& p, const Options& options, std::int64_t queries = 256) {
  return attention(p, options, {.queries = queries}, false);
}

Tensor paged(Probe& p) {
  const Tensor table = p.indices({2, 1});
  return cached(p, {.kv_lengths = p.indices({2}), .k_page_table = table, .v_page_table = table});
}

Tensor latent(Probe& p) { return cached(p, {.qv = p.input({2, 4, 256, 64})}); }

Tensor float8_cache(Probe& p) {
  const Tensor cache = p.input({2, 4, 256, 64});
  return p.graph.attention(p.input({2, 4, 1, 64}, kBFloat16), cache, cache).output;
}

/// Both passes.
Tensor block_scaled(Probe& p) {
  const BlockScales scales = {p.input({2, 4, 256, 2}, kFloat8E8M0)};
  return attention(p,
                   {.q_block_scales = scales, .k_block_scales = scales, .v_block_scales = scales});
}

Tensor packed(Probe& p) {
  const Ragged rows = {p.indices({3}), 256, 512};
  const Tensor x = p.graph.input({p.type, {2, 4, 256, 64}, {0, 64, 256, 1}, rows});
  return p.graph.attention(x, x, x).output;
}

Tensor planned(Probe& p, const MaskDescription& mask) {
  return attention(p, {.mask = p.graph.plan_mask(mask)});
}

Tensor hstu(Probe& p) {
  const Tensor x = p.input({2, 4, 256, 64});
  const Options options = {.silu_divisor = 256};
  const Tensor output = p.graph.attention(x, x, x, options).output;
  return p.graph.attention_backward({x, x, x, {}, {}, output}, options).q;
}

Tensor append(Probe& p) {
  const Dims rows = {2, 4, 1, 64};
  const Dims cache = {2, 4, 256, 64};
  const Rotary rotary = {p.input({256, 32}), p.input({256, 32})};
  const AppendInputs inputs = {p.input(rows), p.input(rows), p.input(cache), p.input(cache),
                               p.indices({2})};
  return p.graph.append_kv(inputs, {.rotary = rotary}).kv_lengths;
}

Tensor merge(Probe& p) {
  const auto part = [&p] {
    return AttentionResult{p.input({2, 4, 8, 64}),
                           p.input({2, 4, 8}, p.type == kFloat64 ? kFloat64 : kFloat32)};
  };
  return p.graph.merge_attention({part(), part()}).output;
}

/// Both passes.
Tensor norm(Probe& p, const std::vector<int>& axes, const Dims& scale_dims, bool centred = true) {
  const Dims dims = {4, 8, 16, 64};
  const Tensor x = p.input(dims);
  const Tensor scale = p.input(scale_dims);
  const NormResult forward = p.graph.norm(x, {axes, centred, scale});
  p.graph.output(forward.output);
  return p.graph.norm_backward({p.input(dims), x, forward.statistics.value(), scale}, {axes}).x;
}

/// Both passes.
Tensor sparse_attention(Probe& p) {
  const SparseAttentionInputs inputs = {p.input({256, 64, 576}), p.input({256, 576}),
                                        p.input({256, 64}, DataType::kInt32)};
  const SparseAttentionResult result = p.graph.sparse_attention(inputs);
  return p.graph.sparse_attention_backward(inputs, {result.output, result.lse, result.output}).q;
}

/// Both passes.
Tensor causal_conv(Probe& p, std::int64_t width, const CausalConvOptions& options = {}) {
  const Tensor x = p.input({1, 64, 256});
  const Tensor weight = p.input({64, width});
  const Tensor output = p.graph.causal_conv1d(x, weight, options).output;
  return p.graph.causal_conv1d_backward({x, weight, output}, options).x;
}

Tensor back_to_back(Probe& p, std::int64_t mixer_width) {
  const B2bConvTensors inputs = {p.input({1, 192, 256}), p.input({192, 3}),
                                 p.input({64, mixer_width}), p.input({64})};
  return p.graph.b2b_causal_conv1d_backward(inputs, p.graph.b2b_causal_conv1d(inputs)).x;
}

Tensor fft_conv(Probe& p) {
  const Tensor x = p.input({1, 64, 256});
  const Tensor weight = p.input({64, 256});
  return p.graph.fft_causal_conv1d_backward(x, weight, p.graph.fft_causal_conv1d(x, weight)).x;
}

/// Both passes. `decay` and `beta` are the dims that those gates have after their heads.
Tensor delta_rule(Probe& p, const Dims& decay, const Dims& beta, int updates = 1,
                  std::int64_t size = 128) {
  const auto rows = [&](std::int64_t count, const Dims& rest, DataType type) {
    Dims dims = {2, count, 4};
    dims.insert(dims.end(), rest.begin(), rest.end());
    return p.input(dims, type);
  };
  const std::int64_t steps = std::int64_t{256} * updates;
  DeltaRuleInputs inputs = {rows(256, {size}, p.type), rows(steps, {size}, p.type),
                            rows(steps, {size}, p.type), rows(steps, beta, p.type),
                            rows(256, decay, kFloat32)};
  if (!beta.empty()) inputs.write = rows(steps, beta, p.type);
  const DeltaRuleOptions options = {.updates_per_token = updates, .normalize_qk = true};
  p.graph.output(p.graph.delta_rule(inputs, options).output);
  return p.graph.delta_rule_backward(inputs, {rows(256, {size}, p.type)}, options).q;
}

Tensor delta_rule_decode(Probe& p) {
  const auto rows = [&] { return p.input({2, 1, 4, 128}); };
  const Tensor pool = p.input({8, 4, 128, 128}, kFloat32);
  return p.graph
      .delta_rule({rows(), rows(), rows(), p.input({2, 1, 4}), p.input({2, 1, 4}), {}, pool},
                  {.update_state = true, .state_slots = p.indices({2})})
      .output;
}

Tensor matrix(Probe& p) { return p.input({256, 256}); }

Tensor product(Probe& p, Tensor a, Tensor b, const MatmulOptions& options = {}) {
  return p.graph.matmul(a, p.graph.transpose(b, {1, 0}), options);
}

Tensor quantized(Probe& p, const QuantizeOptions& options) {
  const QuantizeResult result = p.graph.quantize(matrix(p), options);
  p.graph.output(result.scales);
  return result.values;
}

Tensor dequantized(Probe& p, DataType scales, std::int64_t block) {
  return p.graph.dequantize(matrix(p), p.input({256, 256 / block}, scales),
                            {.block = {1, block}, .type = kBFloat16});
}

Tensor image(Probe& p) { return p.input({2, 64, 16, 16}); }

Tensor convolved(Probe& p, std::int64_t groups, const ConvOptions& options = {}) {
  const Dims dims = {64, 64 / groups, 3, 3};
  const Tensor gradient = p.input({2, 64, 14, 14});
  p.graph.output(p.graph.conv(image(p), p.input(dims), options));
  p.graph.output(p.graph.conv_data_gradient(gradient, p.input(dims), {2, 64, 16, 16}, options));
  return p.graph.conv_weight_gradient(gradient, image(p), dims, options);
}

KeyScoreInputs indexer(Probe& p) {
  return {p.input({1, 256, 64, 128}), p.input({1, 256, 1, 128}), p.input({1, 256, 64}, kFloat32)};
}

Tensor selected(Probe& p) {
  const Tensor q = p.input({1, 256, 16, 128});
  const Tensor k = p.input({1, 256, 1, 128});
  const SelectedAttentionInputs inputs = {q, k, k, p.indices({1, 256, 1, 4})};
  return p.graph.selected_attention_backward(inputs, p.graph.selected_attention(inputs), q).q;
}

}  // namespace

std::vector<Row> rows() {
  using enum Pointwise;
  // One line a row.
  // clang-format off
  return {
    {"[Attention](attention.md), forward and backward", kFloats, [](Probe& p) { return attention(p); }},
    {"Grouped heads, in different ratios for K and V", kHalves, [](Probe& p) { return attention(p, {}, {.k_heads = 2, .v_heads = 1}); }},
    {"Head sizes of 256 for Q and 40 for V", kHalves, [](Probe& p) { return attention(p, {}, {.qk_size = 256, .v_size = 40}); }},
    {"Head size 512", kHalves, [](Probe& p) { return attention(p, {}, {.qk_size = 512, .v_size = 512}); }},
    {"Causal masks and windows", kHalves, [](Probe& p) { return attention(p, {.causal = true, .window_left = 9}); }},
    {"Lengths read on the device", kHalves, [](Probe& p) { return attention(p, {.q_lengths = p.indices({2}), .kv_lengths = p.indices({2})}); }},
    {"Packed batches", kHalves, packed},
    {"An additive bias, and its gradient", kHalves, [](Probe& p) { return attention(p, {.bias = p.input({1, 4, 256, 256})}); }},
    {"A boolean mask", kHalves, [](Probe& p) { return attention(p, {.bias = p.input({2, 1, 256, 256}, kBool)}); }},
    {"ALiBi and a soft cap", kHalves, [](Probe& p) { return attention(p, {.softcap = 30, .alibi_slopes = p.input({4})}); }},
    {"Sinks, and their gradient", kHalves, [](Probe& p) { return attention(p, {.sinks = p.input({4})}); }},
    {"[Score functions](score-functions.md)", kHalves, [](Probe& p) { return attention(p, {.score_function = {{p.graph.pointwise(kTanh, {p.graph.score()})}}}); }},
    {"Dropout", kHalves, [](Probe& p) { return attention(p, {.dropout = {{0.1, p.indices({1}), p.indices({1})}}}); }},
    {"[Mask plans](masks.md), from intervals or bits", kHalves, [](Probe& p) { return planned(p, {256, 256, p.indices({1, 1, 256, 2})}); }},
    {"[Block-sparse attention](masks.md#block-sparse-attention)", kHalves, [](Probe& p) { return planned(p, {.q_extent = 256, .kv_extent = 256, .blocks = p.indices({2, 4, 2, 1})}); }},
    {"[HSTU](masks.md#hstu)", kHalves, hstu},
    {"[Decoding](kv-cache.md)", kFloats, [](Probe& p) { return cached(p, {}, 1); }},
    {"Paged caches", kHalves, paged},
    {"[Latent attention](kv-cache.md#latent-attention) with `qv`", kHalves, latent},
    {"FP8 caches", kFloat8s, float8_cache},
    {"[FP8 attention](attention-fp8.md)", kFloat8s, [](Probe& p) { return cached(p, {}); }},
    {"Its backward pass", kFloat8s, [](Probe& p) { return attention(p); }},
    {"MXFP8 attention", kFloat8s, block_scaled},
    {"Attention that simulates NVFP4", kHalves, [](Probe& p) { return attention(p, {.simulate_nvfp4 = true}); }},
    {"Batch invariance", kHalves, [](Probe& p) { return cached(p, {.batch_invariant = true}); }},
    {"[Appending to a cache](kv-cache.md#appending), with rotary embedding", kFloats, append},
    {"[Merging attention](kv-cache.md#merging)", kFloats, merge},
    {"[DeepSeek sparse attention](sparse-attention.md), forward and backward", kFloats, sparse_attention},

    {"[Top-k](indexer.md#top-k) of long rows", kFloats, [](Probe& p) { return p.graph.top_k(matrix(p), 16).indices; }},
    {"[The indexer's](indexer.md) scores, and their top-k", {kBFloat16, kFloat16, kFloat32, kFloat64, kFloat8E4M3}, [](Probe& p) { return p.graph.top_keys(indexer(p), 16).indices; }},
    {"Their gradients", kFloats, [](Probe& p) { return p.graph.key_scores_backward(indexer(p), p.graph.key_scores(indexer(p))).q; }},
    {"[Attention to selected blocks](nsa.md), forward and backward", kFloats, selected},

    {"[Gated delta net](linear-attention.md), forward and backward", {kBFloat16, kFloat16, kFloat32}, [](Probe& p) { return delta_rule(p, {}, {}); }},
    {"Kimi delta attention", {kBFloat16, kFloat16, kFloat32}, [](Probe& p) { return delta_rule(p, {128}, {}); }},
    {"GDN-2", {kBFloat16, kFloat16, kFloat32}, [](Probe& p) { return delta_rule(p, {128}, {128}); }},
    {"Gated delta product", {kBFloat16, kFloat16, kFloat32}, [](Probe& p) { return delta_rule(p, {}, {}, 2); }},
    {"Delta rule with head size 256", kHalves, [](Probe& p) { return delta_rule(p, {}, {}, 1, 256); }},
    {"Its decode step, in slots of a pool", {kBFloat16, kFloat16, kFloat32}, delta_rule_decode},

    {"[Pointwise operations](fusion.md)", kNumbers, [](Probe& p) { return p.graph.pointwise(kAdd, {matrix(p), p.input({256})}, {p.type}); }},
    {"Reductions", kNumbers, [](Probe& p) { return p.graph.reduce(Reduction::kSum, matrix(p), {0}); }},
    {"Views and concatenation", kNumbers, [](Probe& p) { return p.graph.concatenate({matrix(p), p.graph.transpose(matrix(p), {1, 0})}, 0); }},

    {"[LayerNorm](norms.md), forward and backward", kFloats, [](Probe& p) { return norm(p, {3}, {64}); }},
    {"RMSNorm", kFloats, [](Probe& p) { return norm(p, {3}, {64}, false); }},
    {"Adaptive LayerNorm", kFloats, [](Probe& p) { return norm(p, {3}, {4, 1, 1, 64}); }},
    {"Instance norm", kFloats, [](Probe& p) { return norm(p, {2, 3}, {8, 1, 1}); }},
    {"Batch norm", kFloats, [](Probe& p) { return norm(p, {0, 2, 3}, {8, 1, 1}); }},

    {"[Causal conv1d](conv1d.md), forward and backward", kFloats, [](Probe& p) { return causal_conv(p, 4, {.silu = true}); }},
    {"Causal conv1d of packed sequences, with states", kFloats, [](Probe& p) { return causal_conv(p, 4, {.offsets = p.indices({3}), .initial_state = p.input({2, 64, 3})}); }},
    {"Causal conv1d's decoding step", kFloats, [](Probe& p) { return p.graph.causal_conv1d_update(p.input({2, 64}), p.input({2, 64, 3}), p.input({64, 4})); }},
    {"Back-to-back conv1d, of up to 8 taps", kFloats, [](Probe& p) { return back_to_back(p, 7); }},
    {"Back-to-back conv1d, of more", kFloats, [](Probe& p) { return back_to_back(p, 128); }},
    {"Causal conv1d by FFT", kFloats, fft_conv},

    {"[Matmul](matmul.md)", kFloats, [](Probe& p) { return product(p, matrix(p), matrix(p)); }},
    {"Matmul of 8-bit operands", {kFloat8E4M3, kFloat8E5M2, kInt8}, [](Probe& p) { return product(p, matrix(p), matrix(p)); }},
    {"Matmul of bfloat16 by 8-bit weights", {kFloat8E4M3, kFloat8E5M2, kInt8}, [](Probe& p) { return product(p, p.input({256, 256}, kBFloat16), matrix(p)); }},
    {"Matmul in TF32", {kFloat32}, [](Probe& p) { return product(p, matrix(p), matrix(p), {.allow_tf32 = true}); }},
    {"Matmul with an epilogue", kHalves, [](Probe& p) { return p.graph.pointwise(kGelu, {product(p, matrix(p), matrix(p))}); }},

    {"[Convolution](conv.md) and both its gradients", kFloats, [](Probe& p) { return convolved(p, 1); }},
    {"Depthwise convolution", kFloats, [](Probe& p) { return convolved(p, 64); }},
    {"Convolution of 8-bit operands, forward", {kFloat8E4M3, kFloat8E5M2, kInt8}, [](Probe& p) { return p.graph.conv(image(p), p.input({64, 64, 3, 3})); }},
    {"[Pooling](conv.md#pooling), forward and backward", kFloats, [](Probe& p) { return p.graph.pool_backward(image(p), p.graph.pool(image(p), {.size = {2, 2}}), {.size = {2, 2}}); }},

    {"[Quantisation](quantization.md) to FP8 and FP4", {kBFloat16, kFloat16, kFloat32}, [](Probe& p) { return quantized(p, {kFloat4E2M1, kFloat8E8M0, {1, 32}}); }},
    {"Dequantisation", {kFloat8E4M3, kFloat8E5M2, kFloat4E2M1, kInt8, kInt4}, [](Probe& p) { return dequantized(p, kFloat32, 32); }},
    {"Matmul with 128-deep block scales", {kFloat8E4M3, kFloat8E5M2}, [](Probe& p) { return product(p, dequantized(p, kFloat32, 128), dequantized(p, kFloat32, 128)); }},
    {"Matmul of bfloat16 by MX weights", {kFloat8E4M3, kFloat8E5M2, kFloat4E2M1}, [](Probe& p) { return product(p, p.input({256, 256}, kBFloat16), dequantized(p, kFloat8E8M0, 32)); }},

    {"[Grouped matmul](moe.md), with gather and scatter", kFloats, [](Probe& p) { return p.graph.grouped_matmul(matrix(p), p.input({4, 256, 256}), p.indices({5}), {.gather = p.indices({64}), .scatter = p.indices({64})}); }},
    {"Its weight gradient", kFloats, [](Probe& p) { return p.graph.grouped_weight_gradient(matrix(p), matrix(p), p.indices({5})); }},
    {"Reductions of groups", {kFloat16, kBFloat16, kFloat32, kFloat64, kFloat8E4M3, kFloat8E5M2}, [](Probe& p) { return p.graph.grouped_reduce(Reduction::kAbsMax, matrix(p), p.indices({5})); }},
    {"Top-k routing, sorting by expert and combining", kFloats, [](Probe& p) { return p.graph.combine_rows(matrix(p), p.graph.sort_by_expert(p.graph.route_top_k(p.input({64, 16}), 4).experts, 16).rows); }},
  };
  // clang-format on
}

}  // namespace treadle::support_matrix
