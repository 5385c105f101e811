// What a kernel calls to give up waiting.
#pragma once

#pragma GCC visibility push(default)
namespace treadle::emulator {

unsigned long long next_second();
[[noreturn]] void report_trap();

}  // namespace treadle::emulator
#pragma GCC visibility pop
