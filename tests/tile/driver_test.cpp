// What the driver refuses. Where the real one can be asked safely, it must agree with the emulator.
#include <functional>

#include "harness.h"
#include "runtime/context.h"
#include "runtime/device.h"

namespace treadle::tile {
namespace {

using runtime::TensorMapSpec;

constexpr const char* kMarkOutput = R"(
extern "C" __global__ void test(const __grid_constant__ treadle::tile::Parameters p) {
  *static_cast<int*>(p.outputs[0]) = 1;
})";

void mark(int* output, const runtime::LaunchShape& shape = {}, int device = 0,
          void* stream = nullptr) {
  Parameters parameters = {};
  parameters.outputs[0] = output;
  runtime::load_kernel(source_of(kMarkOutput), 0, device).launch(shape, &parameters, stream);
}

TEST(Driver, RefusesBadTensorMaps) {
  const std::map<std::string, std::function<void(TensorMapSpec&)>> mistakes = {
      {"extent 1 is 0", [](auto& spec) { spec.extents[1] = 0; }},
      {"extent 2 is 4294967297", [](auto& spec) { spec.extents[2] = (1ULL << 32) + 1; }},
      {"stride 1 is 264", [](auto& spec) { spec.strides[0] += 8; }},
      {"stride 4 is 1099511627776", [](auto& spec) { spec.strides[3] = 1ULL << 40; }},
      {"side 1 of the box is 257", [](auto& spec) { spec.box[1] = 257; }},
      {"side 3 of the box is 0", [](auto& spec) { spec.box[3] = 0; }},
      {"has 8 bytes, not a multiple of 16", [](auto& spec) { spec.box[0] = 4; }},
      {"256 bytes, more than the swizzle's 128", [](auto& spec) { spec.box[0] = 128; }},
      {"the rank is 0", [](auto& spec) { spec.rank = 0; }}};
  const Buffer<u16> matrix(512 * 128, 0);
  const TensorMapSpec good = matrix_map(DataType::kFloat16, 512, 128, 8, 64, 128);
  const auto expect_refusal = [](const TensorMapSpec& spec, u16* base, const std::string& reason) {
    EXPECT_TRUE(matches(error_of([&] { encode(spec, base); }),
                        is_emulated() ? reason : "CUDA_ERROR_INVALID_VALUE"))
        << reason;
  };

  EXPECT_NO_THROW(encode(good, matrix.data()));
  expect_refusal(good, matrix.data() + 4, "the base 0x[0-9a-f]+ is not a multiple of 16");
  for (const auto& [reason, spoil] : mistakes) {
    TensorMapSpec spec = good;
    spoil(spec);
    expect_refusal(spec, matrix.data(), reason);
  }
}

using EmulatedDriver = Emulated;

TEST_F(EmulatedDriver, RefusesBadLaunches) {
  const Buffer<int> output(1, 0);
  EXPECT_TRUE(matches(error_of([&] { mark(output.data(), {.threads = 1025}); }), "size 1025"));
  EXPECT_TRUE(matches(error_of([&] { mark(output.data(), {.blocks = 3, .cluster = 2}); }),
                      "3 blocks is not whole clusters of 2"));
  EXPECT_TRUE(matches(error_of([] { runtime::load_kernel(source_of(kMarkOutput), 228 * 1024, 0); }),
                      "needs 233472 bytes of shared memory"));
  EXPECT_EQ(output.read()[0], 0);
}

TEST_F(EmulatedDriver, KeepsItsTwoDevicesApart) {
  const Buffer<int> on_first(1, 0);
  void* first_stream = nullptr;
  runtime::check(runtime::driver().create_stream(&first_stream, 0), "creating a stream");
  EXPECT_EQ(runtime::device_facts(1).capability, 90);

  const runtime::ContextScope second(runtime::primary_context(1));
  const Buffer<int> on_second(1, 0);
  EXPECT_TRUE(matches(error_of([&] { mark(on_second.data(), {}, 0); }), "loaded on device 0"));
  EXPECT_TRUE(matches(error_of([&] { mark(on_second.data(), {}, 1, first_stream); }),
                      "the stream belongs to device 0"));
  EXPECT_TRUE(matches(error_of([&] { mark(on_first.data(), {}, 1); }), "outside every tensor"));

  mark(on_second.data(), {}, 1);
  EXPECT_EQ(on_second.read()[0], 1);
  EXPECT_EQ(counter("last_device"), 1);
  runtime::check(runtime::driver().destroy_stream(first_stream), "destroying a stream");
}

TEST_F(EmulatedDriver, TakesHostMemoryOnlyWhileItIsRegistered) {
  use_device();
  int output = 0;
  TREADLE_EMULATOR_CALL(register)(&output, sizeof output, 0);
  mark(&output);
  EXPECT_EQ(output, 1);

  output = 0;
  TREADLE_EMULATOR_CALL(unregister)(&output);
  EXPECT_TRUE(matches(error_of([&] { mark(&output); }), "outside every tensor"));
  EXPECT_EQ(output, 0);
}

}  // namespace
}  // namespace treadle::tile
