// Runs a CUDA kernel on the CPU. Each GPU thread is a coroutine that suspends at barriers and
// shuffles.
//
// A lane, a warp or a block runs as far ahead as its barriers allow, and the order of all three
// flips from launch to launch. So a missing barrier shows as a wrong result.
#include <coroutine>

#define __device__
#define __global__
#define __launch_bounds__(thread_count)
#define EXPECT(condition) if (!(condition)) throw OUT_OF_BOUNDS
#define __syncwarp() co_await Suspend{AT_WARP}
#define __syncthreads() co_await Suspend{AT_BLOCK}
#define SYNC_GRID() co_await Suspend{AT_GRID}
#define __shfl_xor_sync(mask, value, distance) (co_await Suspend{AT_WARP, value, distance})
#define tanhf __builtin_tanhf
#define expf __builtin_expf
#define logf __builtin_logf
#define sqrtf __builtin_sqrtf
#define fmaxf __builtin_fmaxf
#define llrintf __builtin_llrintf

enum Fault { NONE, OUT_OF_BOUNDS, DIVERGED };
enum State { DONE, AT_WARP, AT_BLOCK, AT_GRID, READY };
struct Thread { void* frame; State state; float sent, received; int distance; };
static thread_local struct { unsigned x; } threadIdx, blockIdx, gridDim;
static thread_local Thread* current;
static thread_local float* shared_memory;
static thread_local int shared_float_count;

template <class T> void atomicAdd(T* address, T value) { *address += value; }

struct Suspend {
  State state;
  float value = 0;
  int distance = 0;
  bool await_ready() { return false; }
  void await_suspend(std::coroutine_handle<> frame) {
    *current = {frame.address(), state, value, 0, distance};
  }
  float await_resume() { return current->received; }
};

template <class... Arguments> struct std::coroutine_traits<void, Arguments...> {
  struct promise_type {
    void get_return_object() {}
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
  };
};

// Runs a group's parts until they suspend, and again for as long as all stop at its `barrier`.
template <class Run, class Release>
State run_group(int part_count, bool is_flipped, State barrier, Run run, Release release) {
  for (;;) {
    State state = run(is_flipped ? part_count - 1 : 0);
    for (int n = 1; n < part_count; n++)
      if (run(is_flipped ? part_count - 1 - n : n) != state) throw DIVERGED;
    if (state != barrier) return state;
    release();
  }
}

template <class Arguments>
int emulate(void (*kernel)(Arguments), Arguments* arguments, int block_count, int block_size,
            float* memory, int float_count, bool is_flipped) {
  Thread* threads = new Thread[block_count * block_size]();
  Fault fault = NONE;
  gridDim.x = block_count, shared_float_count = float_count;
  try {
    run_group(block_count, is_flipped, AT_GRID, [&](int block) {
      blockIdx.x = block, shared_memory = memory + block * float_count;
      return run_group(block_size / 32, is_flipped, AT_BLOCK, [&](int warp) {
        Thread* lanes = threads + block * block_size + warp * 32;
        return run_group(32, is_flipped, AT_WARP, [&](int lane) {
          threadIdx.x = warp * 32 + lane, current = lanes + lane, current->state = DONE;
          if (current->frame) std::coroutine_handle<>::from_address(current->frame).resume();
          else kernel(*arguments);
          return current->state;
        }, [&] {
          for (int n = 0; n < 32; n++) lanes[n].received = lanes[n ^ lanes[n].distance].sent;
        });
      }, [] {});
    }, [] {});
  } catch (Fault caught) {
    fault = caught;
  }
  delete[] threads;
  return fault;
}
