// Who a thread is, what the lanes of a warp do together, and the register pool.
#include <utility>

#include "fault.h"
#include "grid.h"

namespace treadle::emulator {
namespace {

void finish_exchange_if_all_arrived(Warp& warp) {
  if (warp.arrived == 0 || warp.arrived != warp.live) return;
  // Lanes that have exited bring zeros.
  WarpOperands& all = warp.operands[warp.exchanges++ % 2];
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    if ((warp.live >> lane & 1) == 0) all[lane] = {};
  }
  grid().wake(warp, std::exchange(warp.arrived, 0));
}

void check_register_request(int registers) {
  if (registers < 24 || registers > 256 || registers % 8 != 0) {
    fail("setmaxnreg to ", registers, ": it takes a multiple of 8 from 24 to 256");
  }
}

int& register_pool() {
  return this_block().free_registers[this_thread().warp_index() % kWarpgroupWarps];
}

}  // namespace

const WarpOperands& exchange(std::string_view instruction, const LaneOperands& operands) {
  const Thread& thread = this_thread();
  Warp& warp = *thread.warp;
  // Names are literals, so equal ones nearly always have one address.
  if (warp.arrived != 0 && warp.instruction.data() != instruction.data() &&
      warp.instruction != instruction) {
    fail("the warp has diverged: this lane is at ", instruction, " while lanes ", hex(warp.arrived),
         " are at ", warp.instruction);
  }
  warp.instruction = instruction;
  WarpOperands& all = warp.operands[warp.exchanges % 2];
  all[thread.lane()] = operands;
  warp.arrived |= 1U << thread.lane();
  finish_exchange_if_all_arrived(warp);
  // The last lane stops too, so that the warp moves on as one.
  grid().suspend([&warp] { return text("the rest of the warp at ", warp.instruction); });
  return all;
}

void leave_warp() {
  Warp& warp = *this_thread().warp;
  warp.live &= ~(1U << this_thread().lane());
  finish_exchange_if_all_arrived(warp);
}

int thread_index() { return this_thread().index; }
int block_index() { return this_block().index; }
int block_count() { return grid().block_count(); }

u32 shuffle(u32 value, int lane) {
  return exchange("a shuffle", {value})[static_cast<u32>(lane) % kWarpThreads][0];
}

u32 ballot(bool vote) {
  const WarpOperands& votes = exchange("a vote", {vote ? 1U : 0U});
  u32 result = 0;
  for (int lane = 0; lane < kWarpThreads; ++lane) result |= votes[lane][0] << lane;
  return result;
}

void sync_warp() { exchange("sync_warp"); }

bool elect_one() {
  exchange("elect_one");
  return this_thread().lane() == 0;
}

void shrink_registers(int registers) {
  check_register_request(registers);
  Warp& warp = *this_thread().warp;
  if (registers > warp.registers) fail("setmaxnreg.dec from ", warp.registers, " to ", registers);
  exchange("setmaxnreg");
  register_pool() += std::exchange(warp.registers, registers) - registers;
  grid().wake(this_block().register_waiters);
}

void grow_registers(int registers) {
  check_register_request(registers);
  Warp& warp = *this_thread().warp;
  if (registers < warp.registers) fail("setmaxnreg.inc from ", warp.registers, " to ", registers);
  exchange("setmaxnreg");
  int& pool = register_pool();
  while (pool < registers - warp.registers) {
    grid().wait(this_block().register_waiters, [&] {
      return text("setmaxnreg to raise ", warp.registers, " registers to ", registers, ", with ",
                  pool, " in the pool");
    });
  }
  pool -= registers - std::exchange(warp.registers, registers);
}

}  // namespace treadle::emulator
