// <cudnn_frontend.h>, on the CPU. What it shares with Python is tested there.
#include <cudnn_frontend.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <deque>
#include <fstream>
#include <iterator>
#include <numeric>

namespace {

namespace fe = cudnn_frontend;
using fe::graph::Graph;
using fe::graph::Pointwise_attributes;
using fe::graph::Tensor_attributes;
using Floats = std::vector<float>;
using Tensor = std::shared_ptr<Tensor_attributes>;

Graph cpu_graph(fe::DataType_t io_type) {
  auto cpu = std::make_shared<fe::DeviceProperties>();
  cpu->set_device_id(-1);
  Graph graph;
  graph.set_io_data_type(io_type)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT)
      .set_device_properties(cpu);
  return graph;
}

/// The graph of `fixture_graph` in tests/python/test_cudnn_graph.py.
Graph fixture_graph(fe::DataType_t io_type) {
  Graph graph = cpu_graph(io_type);
  const auto input = [&graph](const char* name, std::int64_t uid) {
    return graph.tensor(Tensor_attributes()
                            .set_name(name)
                            .set_uid(uid)
                            .set_dim({1, 2, 24, 64})
                            .set_stride({3072, 1536, 64, 1}));
  };
  const auto [o, stats] = graph.sdpa(input("q", 0), input("k", 1), input("v", 2),
                                     fe::graph::SDPA_attributes()
                                         .set_name("attention")
                                         .set_generate_stats(false)
                                         .set_attn_scale(0.1F)
                                         .set_causal_mask(true));
  EXPECT_EQ(stats, nullptr);
  graph
      .pointwise(o, graph.tensor(2.0F),
                 Pointwise_attributes().set_name("double").set_mode(fe::PointwiseMode_t::MUL))
      ->set_output(true)
      .set_uid(9);
  return graph;
}

TEST(CudnnFrontend, WritesAndReadsThePythonModulesBytes) {
  std::ifstream file(TREADLE_FIXTURE, std::ios::binary);
  std::vector<std::uint8_t> fixture(std::istreambuf_iterator<char>(file), {});
  Graph graph = fixture_graph(fe::DataType_t::HALF);
  ASSERT_TRUE(graph.build({fe::HeurMode_t::A}).is_good());
  std::vector<std::uint8_t> bytes;
  ASSERT_TRUE(graph.serialize(bytes).is_good());
  EXPECT_EQ(bytes, fixture);

  Graph copy = cpu_graph(fe::DataType_t::NOT_SET);
  ASSERT_TRUE(copy.deserialize(nullptr, fixture).is_good());
  EXPECT_EQ(copy.get_workspace_size(), graph.get_workspace_size());
  fixture.pop_back();
  EXPECT_EQ(copy.deserialize(fixture).get_code(), fe::error_code_t::UNSUPPORTED_GRAPH_FORMAT);
}

TEST(CudnnFrontend, RunsCausalAttentionByUid) {
  Graph graph = fixture_graph(fe::DataType_t::FLOAT);
  cudnnHandle_t handle = nullptr;
  ASSERT_EQ(cudnnCreate(&handle), CUDNN_STATUS_SUCCESS);
  ASSERT_TRUE(graph.build(handle, {fe::HeurMode_t::A}, fe::BuildPlanPolicy_t::ALL).is_good());
  // With equal scores, row i averages the values 0 to i.
  Floats zeros(3072);
  Floats values(3072);
  Floats out(3072, NAN);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i / 64 % 24);
  Floats workspace(graph.get_autotune_workspace_size() / sizeof(float) + 1, NAN);
  std::unordered_map<std::int64_t, void*> pack = {
      {0, zeros.data()}, {1, zeros.data()}, {2, values.data()}, {9, out.data()}};
  ASSERT_TRUE(graph.autotune(handle, pack, workspace.data()).is_good());
  std::fill(out.begin(), out.end(), NAN);
  ASSERT_TRUE(graph.execute(handle, pack, workspace.data()).is_good());
  for (std::size_t i = 0; i < out.size(); ++i) ASSERT_NEAR(out[i], values[i], 1e-5);

  pack.erase(1);
  EXPECT_EQ(graph.execute(handle, pack, workspace.data()).get_code(),
            fe::error_code_t::INVALID_VARIANT_PACK);
  cudnnDestroy(handle);
}

TEST(CudnnFrontend, GivesEachScaleOfFloat8AttentionItsPlace) {
  Graph graph = cpu_graph(fe::DataType_t::FP8_E4M3);
  std::unordered_map<Tensor, void*> pack;
  std::deque<float> numbers;
  const auto number = [&](const Tensor& tensor, float value) {
    tensor->set_dim({1, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(fe::DataType_t::FLOAT);
    pack[tensor] = &numbers.emplace_back(value);
  };
  const auto scale = [&](float value) {
    Tensor tensor = graph.tensor(Tensor_attributes());
    number(tensor, value);
    return tensor;
  };
  // One query meets one key, and every value is 1.
  std::uint8_t one = 0x38;
  const Tensor x = graph.tensor(Tensor_attributes().set_dim({1, 1, 1, 1}).set_stride({1, 1, 1, 1}));
  pack[x] = &one;
  const auto [o, stats, amax_s, amax_o] =
      graph.sdpa_fp8(x, x, x, scale(2), scale(3), scale(5), scale(0.5F), scale(4), scale(7),
                     fe::graph::SDPA_fp8_attributes().set_generate_stats(true));
  const auto [dq, dk, dv, amax_dq, amax_dk, amax_dv, amax_dp] = graph.sdpa_fp8_backward(
      x, x, x, x, x, stats, scale(2), scale(3), scale(5), scale(4), scale(7), scale(0.5F),
      scale(0.25F), scale(4), scale(3), scale(5), scale(0.5F), scale(2), {});
  const std::vector<std::pair<Tensor, float>> wanted = {
      {o, 70},     {stats, 6},   {amax_s, 1}, {amax_o, 10},  {amax_dp, 7}, {amax_dq, 10.5F},
      {dq, 31.5F}, {amax_dk, 7}, {dk, 35},    {amax_dv, 14}, {dv, 7}};
  for (const auto& [tensor, value] : wanted) {
    number(tensor, NAN);
    tensor->set_output(true);
  }
  ASSERT_EQ(graph.build({fe::HeurMode_t::A}).get_message(), "");
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1, NAN);
  ASSERT_EQ(graph.execute(nullptr, pack, workspace.data()).get_message(), "");
  for (const auto& [tensor, value] : wanted) {
    EXPECT_NEAR(*static_cast<float*>(pack[tensor]), value, 1e-4) << tensor->get_name();
  }
}

TEST(CudnnFrontend, ForgetsOverridesAfterTheirExecution) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor x = graph.tensor(Tensor_attributes().set_dim({4}).set_stride({1}));
  const Tensor y = graph.pointwise(x, Pointwise_attributes().set_mode(fe::PointwiseMode_t::NEG));
  y->set_output(true);
  ASSERT_TRUE(graph.build({fe::HeurMode_t::A}).is_good());
  Floats in = {1, 2, 3, 4};
  Floats out(4);
  const std::unordered_map<Tensor, void*> pack = {{x, in.data()}, {y, out.data()}};
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1);
  const std::vector uids = {x->get_uid(), y->get_uid()};
  ASSERT_EQ(
      graph.execute(nullptr, pack, workspace.data(), uids, {{2}, {2}}, {{2}, {1}}).get_message(),
      "");
  EXPECT_EQ(out, (Floats{-1, -3, 0, 0}));
  ASSERT_TRUE(graph.autotune(nullptr, pack, workspace.data()).is_good());
  EXPECT_EQ(out, (Floats{-1, -2, -3, -4}));
}

Tensor dense(Graph& graph, const std::vector<std::int64_t>& dims) {
  const std::vector<std::int64_t> strides = {dims[1] * dims[2] * dims[3], dims[2] * dims[3],
                                             dims[3], 1};
  return graph.tensor(Tensor_attributes().set_dim(dims).set_stride(strides));
}

TEST(CudnnFrontend, RotatesWithPointersInTheOrderOfTheirUids) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor x = dense(graph, {1, 1, 1, 3});
  const Tensor freqs = dense(graph, {1, 1, 1, 2});
  x->set_uid(7);
  freqs->set_uid(5);
  graph.rope(x, freqs, fe::graph::RoPE_attributes().set_rope_dim(2).set_output_scale(2))
      ->set_uid(6);
  ASSERT_EQ(graph.build({fe::HeurMode_t::A}).get_message(), "");
  EXPECT_EQ(graph.get_variant_pack_uids_sorted(), (std::vector<std::int64_t>{5, 6, 7}));
  Floats in = {1, 2, 3};
  Floats angles = {std::acos(0.0F), NAN};
  Floats out(3, NAN);
  std::array<void*, 3> pointers = {angles.data(), out.data(), in.data()};
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1, NAN);
  EXPECT_EQ(graph.execute(nullptr, pointers.data(), 2, workspace.data()).get_code(),
            fe::error_code_t::INVALID_VARIANT_PACK);
  ASSERT_EQ(graph.execute(nullptr, pointers.data(), 3, workspace.data()).get_message(), "");
  const Floats wanted = {2, -6, 4};
  for (std::size_t i = 0; i < out.size(); ++i) EXPECT_NEAR(out[i], wanted[i], 1e-6);
}

TEST(CudnnFrontend, TakesFromThePackOnlyAScalarThatHoldsNoValue) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor x = dense(graph, {1, 1, 1, 2});
  const Tensor held = graph.tensor(Tensor_attributes(2.0F).set_as_runtime_parameter());
  const Tensor bound = graph.tensor(
      Tensor_attributes(0.0F).set_compile_time_constant(3.0F).set_as_runtime_parameter());
  const Tensor constant = graph.tensor(Tensor_attributes(0.0F).set_compile_time_constant(5.0F));
  Tensor y = x;
  for (const Tensor& factor : {held, bound, constant})
    y = graph.pointwise(y, factor, Pointwise_attributes().set_mode(fe::PointwiseMode_t::MUL));
  y->set_output(true);
  ASSERT_EQ(graph.build({fe::HeurMode_t::A}).get_message(), "");
  Floats in = {1, -2};
  Floats out(2, NAN);
  float seven = 7;
  std::unordered_map<Tensor, void*> pack = {{x, in.data()}, {bound, &seven}, {y, out.data()}};
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1, NAN);
  ASSERT_EQ(graph.execute(nullptr, pack, workspace.data()).get_message(), "");
  EXPECT_EQ(out, (Floats{70, -140}));
}

TEST(CudnnFrontend, MasksAsTheOptionsDoWithAScoreModifierAndRng) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor q = dense(graph, {1, 1, 6, 1});
  const Tensor kv = dense(graph, {1, 1, 16, 1});
  const Tensor sums = dense(graph, {2, 1, 1, 1});
  sums->set_data_type(fe::DataType_t::INT32);
  const Tensor dump = dense(graph, {1, 1, 6, 16});
  const Tensor seed = graph.tensor(std::int64_t{5});
  const Tensor zero = graph.tensor(std::int64_t{0});
  const auto corner = fe::DiagonalAlignment_t::BOTTOM_RIGHT;
  const auto common =
      fe::graph::SDPA_attributes().set_generate_stats(false).set_dropout(0.25F, seed, zero);
  const Tensor by_options = graph.sdpa(q, kv, kv,
                                       fe::graph::SDPA_attributes(common)
                                           .set_diagonal_alignment(corner)
                                           .set_diagonal_band_left_bound(3)
                                           .set_diagonal_band_right_bound(1)
                                           .set_rng_dump(dump))[0];
  const auto band = [&](const std::shared_ptr<Graph>& inner, const Tensor& score) {
    return fe::graph::attn::score_modifiers::sliding_window_mask(inner, score, corner, 3, 1, 6, 0,
                                                                 nullptr, nullptr, nullptr, sums);
  };
  const Tensor by_modifier =
      graph.sdpa(q, kv, kv, fe::graph::SDPA_attributes(common).set_score_mod(band))[0];
  const Tensor drawn = graph.rng(nullptr, nullptr,
                                 fe::graph::Rng_attributes()
                                     .set_distribution(fe::RngDistribution_t::BERNOULLI)
                                     .set_bernoulli_probability(0.75)
                                     .set_seed(5)
                                     .set_dim({6, 16}));
  for (const Tensor& result : {by_options, by_modifier, drawn}) result->set_output(true);
  ASSERT_EQ(graph.build({fe::HeurMode_t::A}).get_message(), "");

  std::array<std::int32_t, 2> starts = {4, 20};
  std::unordered_map<Tensor, Floats> values = {{q, Floats(6)}, {kv, Floats(16)}};
  std::iota(values[kv].begin(), values[kv].end(), 1.0F);
  for (const Tensor& result : {by_options, by_modifier, dump, drawn})
    values[result].assign(result->get_volume(), NAN);
  std::unordered_map<Tensor, void*> pack = {{sums, starts.data()}};
  for (auto& [tensor, floats] : values) pack[tensor] = floats.data();
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1, NAN);
  ASSERT_EQ(graph.execute(nullptr, pack, workspace.data()).get_message(), "");
  for (std::size_t i = 0; i < 6; ++i)
    EXPECT_NEAR(values[by_modifier][i], values[by_options][i], 1e-5);
  EXPECT_EQ(values[drawn], values[dump]);
}

TEST(CudnnFrontend, FinalisesBatchStatistics) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  // Of the values 1 and 5: the sum and the sum of squares. Then scale, bias and running statistics.
  Floats values = {6, 26, 6, 1, 7, 2, NAN, NAN, NAN, NAN, NAN, NAN};
  std::vector<Tensor> tensors(6);
  for (Tensor& tensor : tensors)
    tensor = graph.tensor(Tensor_attributes().set_dim({1, 1}).set_stride({1, 1}));
  const auto options = fe::graph::BN_finalize_attributes().set_previous_running_stats(
      tensors[4], tensors[5], graph.tensor(0.25F));
  for (const Tensor& result :
       graph.bn_finalize(tensors[0], tensors[1], tensors[2], tensors[3], graph.tensor(12.0F),
                         graph.tensor(std::int64_t{2}), options)) {
    result->set_output(true);
    tensors.push_back(result);
  }
  ASSERT_EQ(graph.build({fe::HeurMode_t::A}).get_message(), "");
  std::unordered_map<Tensor, void*> pack;
  for (std::size_t i = 0; i < tensors.size(); ++i) pack[tensors[i]] = &values[i];
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1);
  ASSERT_EQ(graph.execute(nullptr, pack, workspace.data()).get_message(), "");
  const Floats wanted = {1.5, -3.5, 3, 0.25, 6, 3.5};
  for (std::size_t i = 0; i < wanted.size(); ++i) EXPECT_FLOAT_EQ(values[6 + i], wanted[i]);
}

TEST(CudnnFrontend, ReturnsErrorsAsCodes) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor x = graph.tensor(Tensor_attributes().set_dim({1, 4, 4}));
  const Tensor y = graph.pointwise(x, Pointwise_attributes().set_mode(fe::PointwiseMode_t::EXP));
  y->set_output(true);
  EXPECT_EQ(graph.validate().get_code(), fe::error_code_t::ATTRIBUTE_NOT_SET);
  x->set_stride({4, 1});
  EXPECT_EQ(graph.validate().get_code(), fe::error_code_t::INVALID_VALUE);
  x->set_stride({16, 4, 1});
  auto pooling = fe::graph::Resample_attributes().set_window({2}).set_stride({2});
  pooling.set_pre_padding({0}).set_post_padding({0}).set_padding_mode(fe::PaddingMode_t::ZERO_PAD);
  graph.resample(y, pooling.set_resampling_mode(fe::ResampleMode_t::BILINEAR))[0]->set_output(true);
  const fe::error_t declined = graph.build({fe::HeurMode_t::A});
  EXPECT_EQ(declined.get_code(), fe::error_code_t::GRAPH_NOT_SUPPORTED);
  EXPECT_NE(declined.get_message().find("must be MAXPOOL"), std::string::npos);
}

TEST(CudnnFrontend, GivesTheTermsOfABatchNormsGradient) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  // DY, X, and the mean, inverse deviation and scale of their one channel.
  std::vector<Floats> values = {{3, 1}, {1, 5}, {3}, {0.5}, {4}};
  std::vector<Tensor> tensors;
  for (const Floats& one : values) {
    const auto size = static_cast<std::int64_t>(one.size());
    tensors.push_back(
        graph.tensor(Tensor_attributes().set_dim({size, 1, 1}).set_stride({1, 1, 1})));
  }
  Floats terms(5);
  std::unordered_map<Tensor, void*> pack;
  const auto results =
      graph.dbn_weight(tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], {});
  for (std::size_t i = 0; i < terms.size(); ++i) {
    results[i]->set_output(true);
    pack.insert({{tensors[i], values[i].data()}, {results[i], &terms[i]}});
  }
  ASSERT_EQ(graph.build({fe::HeurMode_t::A}).get_message(), "");
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1);
  ASSERT_EQ(graph.execute(nullptr, pack, workspace.data()).get_message(), "");
  // Two values always normalise to -1 and 1, so 2 * DY + X - 7 is 0 for both.
  EXPECT_EQ(terms, Floats({-2, 4, 2, 1, -7}));
}

TEST(CudnnFrontend, PoolsAConvolution) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor x = graph.tensor(Tensor_attributes().set_dim({1, 1, 5}).set_stride({5, 5, 1}));
  const Tensor w = graph.tensor(Tensor_attributes().set_dim({1, 1, 2}).set_stride({2, 2, 1}));
  auto convolution = fe::graph::Conv_fprop_attributes().set_padding({0}).set_stride({1});
  convolution.set_dilation({1}).set_convolution_mode(fe::ConvolutionMode_t::CONVOLUTION);
  auto pooling = fe::graph::Resample_attributes().set_window({2}).set_stride({2});
  pooling.set_pre_padding({0}).set_post_padding({0}).set_generate_index(true);
  pooling.set_resampling_mode(fe::ResampleMode_t::MAXPOOL);
  pooling.set_padding_mode(fe::PaddingMode_t::NEG_INF_PAD);
  const auto [y, index] = graph.resample(graph.conv_fprop(x, w, convolution), pooling);
  y->set_output(true);
  index->set_output(true).set_data_type(fe::DataType_t::INT8);
  ASSERT_EQ(graph.build({fe::HeurMode_t::A}).get_message(), "");

  Floats image = {1, 2, 5, 4, 0};
  Floats filter = {10, 1};
  Floats maxima(2);
  std::vector<std::int8_t> places(2, -1);
  std::unordered_map<Tensor, void*> pack = {
      {x, image.data()}, {w, filter.data()}, {y, maxima.data()}, {index, places.data()}};
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1);
  ASSERT_EQ(graph.execute(nullptr, pack, workspace.data()).get_message(), "");
  EXPECT_EQ(maxima, Floats({52, 45}));
  EXPECT_EQ(places, std::vector<std::int8_t>({1, 0}));

  const Tensor bytes = graph.tensor_like(x, "bytes");
  bytes->set_data_type(fe::DataType_t::INT8);
  graph.resample(bytes, pooling)[0]->set_output(true);
  EXPECT_EQ(graph.build({fe::HeurMode_t::A}).get_code(), fe::error_code_t::GRAPH_NOT_SUPPORTED);
}

Tensor matrices(Graph& graph, const std::vector<std::int64_t>& dims,
                fe::DataType_t type = fe::DataType_t::FLOAT) {
  return graph.tensor(Tensor_attributes()
                          .set_dim(dims)
                          .set_stride({dims[1] * dims[2], dims[2], 1})
                          .set_data_type(type));
}

void run(Graph& graph, const std::unordered_map<Tensor, void*>& pack) {
  const auto status = graph.build({fe::HeurMode_t::A});
  ASSERT_TRUE(status.is_good()) << status.get_message();
  Floats workspace(graph.get_workspace_size() / sizeof(float) + 1, NAN);
  ASSERT_TRUE(graph.execute(nullptr, pack, workspace.data()).is_good());
}

TEST(CudnnFrontend, PadsWhatAMatmulsOverridesLeaveOut) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor a = matrices(graph, {2, 2, 2});
  const Tensor b = matrices(graph, {2, 2, 2});
  const Tensor m = matrices(graph, {2, 1, 1}, fe::DataType_t::INT32);
  const Tensor n = graph.tensor_like(m);
  const Tensor k = graph.tensor_like(m);
  const Tensor c = graph.matmul(a, b,
                                fe::graph::Matmul_attributes()
                                    .set_m_override(m)
                                    .set_n_override(n)
                                    .set_k_override(k)
                                    .set_padding(-9));
  c->set_output(true);
  Floats left = {1, NAN, 2, NAN, 1, 2, NAN, NAN};
  Floats right = {3, NAN, NAN, NAN, 1, 2, 3, 4};
  Floats out(8, NAN);
  std::vector<int> rows = {2, 1};
  std::vector<int> others = {1, 2};
  run(graph, {{a, left.data()},
              {b, right.data()},
              {c, out.data()},
              {m, rows.data()},
              {n, others.data()},
              {k, others.data()}});
  EXPECT_EQ(out, (Floats{3, -9, 6, -9, 7, 10, -9, -9}));
}

TEST(CudnnFrontend, MultipliesGroupsByFourBitWeights) {
  Graph graph = cpu_graph(fe::DataType_t::FLOAT);
  const Tensor token = matrices(graph, {1, 3, 2});
  const Tensor codes = matrices(graph, {2, 2, 2}, fe::DataType_t::INT4);
  const Tensor scale = matrices(graph, {2, 1, 2});
  const Tensor starts = matrices(graph, {2, 1, 1}, fe::DataType_t::INT32);
  const Tensor weight = graph.block_scale_dequantize(
      codes, scale,
      fe::graph::Block_scale_dequantize_attributes().set_block_size(2).set_block_size(1, 1));
  const Tensor product = graph.moe_grouped_matmul(
      token, weight, starts, nullptr, nullptr,
      fe::graph::Moe_grouped_matmul_attributes().set_mode(fe::MoeGroupedMatmulMode_t::NONE));
  const Tensor gradient = graph.moe_grouped_matmul_bwd(product, token, starts, {});
  product->set_output(true);
  gradient->set_output(true);
  Floats tokens = {1, 2, 1, 0, 0, 1};
  std::vector<std::uint8_t> nibbles = {0x21, 0xf3, 0x54, 0x86};
  Floats scales = {1, 10, 2, 3};
  std::vector<int> firsts = {0, 1};
  Floats out(6, NAN);
  Floats gradients(8, NAN);
  run(graph, {{token, tokens.data()},
              {codes, nibbles.data()},
              {scale, scales.data()},
              {starts, firsts.data()},
              {product, out.data()},
              {gradient, gradients.data()}});
  EXPECT_EQ(out, (Floats{7, 0, 8, 15, 12, -24}));
  EXPECT_EQ(gradients, (Floats{7, 14, 0, 0, 8, 12, 15, -24}));
}

}  // namespace
