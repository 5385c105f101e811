// What tests can ask of the emulator beyond the driver's API. See docs/emulator.md.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

/// Lets kernels on `device`, or on any device if it is -1, touch a range of host memory.
void treadle_emulator_register(const void* start, std::size_t bytes, int device);
void treadle_emulator_unregister(const void* start);

void treadle_emulator_set_seed(std::uint64_t seed);

/// -1 for an unknown name.
std::int64_t treadle_emulator_counter(const char* name);
}
