// Runs a kernel's grid on the CPU, one threadgroup at a time, with a fiber for each GPU thread.
//
// A SIMD group runs as far as it can, to a barrier or its end, before the next one starts.
// That is the widest skew that a GPU allows, so a missing barrier shows as a wrong result.
#pragma once

// All threadgroup variables are linked into one section, so that the scheduler can check their
// total size and fill them with NaN before each threadgroup runs.
extern "C" char __start_threadgroup_memory[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_threadgroup_memory[] __attribute__((weak, visibility("hidden")));

namespace emulator {
void run_kernel(void** buffers, const Thread& self);

struct Context { void *resume, *stack, *frame; };
enum State { RUNNABLE, AT_EXCHANGE, AT_BARRIER, DONE };
struct Fiber {
  Context context;
  State state;
  int site;
  Thread self;
};

static Fiber fibers[1024], *current;
static Context scheduler;
// There are two exchanges, because the first lanes to resume fill in the operands of their next
// SIMD operation while the other lanes have yet to read those of the previous one.
static Exchange exchanges[2], *filling;
static void** bound;
static const char* failure;

__attribute__((always_inline)) inline void switch_to(Context* from, Context* to) {
  asm volatile(
      "leaq 1f(%%rip), %%rax; movq %%rax, (%0); movq %%rsp, 8(%0); movq %%rbp, 16(%0);"
      "movq 8(%1), %%rsp; movq 16(%1), %%rbp; jmpq *(%1); 1:"
      : "+S"(from), "+D"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

__attribute__((always_inline)) inline void park(State state, int site) {
  current->state = state, current->site = site;
  switch_to(&current->context, &scheduler);
}

__attribute__((always_inline)) int lane() { return current->self.thread_index_in_simdgroup; }

void barrier(int site) { park(AT_BARRIER, site); }

__attribute__((always_inline)) const Exchange* exchange(int site, float a, float b, float c,
                                                        float d) {
  Exchange* all = filling;
  float* mine = all->value[lane()];
  mine[0] = a, mine[1] = b, mine[2] = c, mine[3] = d;
  all->active |= 1u << lane();
  park(AT_EXCHANGE, site);
  return all;
}

static void start() {
  run_kernel(bound, current->self);
  park(DONE, 0);
}

// Advances a SIMD group until its lanes have exited or wait at a barrier.
static void run_simd_group(Fiber* lanes, int count) {
  for (int round = 0; !failure; round++) {
    filling = &exchanges[round % 2];
    filling->active = 0;
    const Fiber* leader = nullptr;
    for (current = lanes; current < lanes + count && !failure; current++) {
      if (current->state == DONE) continue;
      switch_to(&scheduler, &current->context);
      if (current->state == DONE) continue;
      if (!leader) leader = current;
      if (current->state != leader->state || current->site != leader->site)
        failure = "the lanes of a SIMD group wait at different operations";
    }
    if (!leader || leader->state == AT_BARRIER) return;
  }
}

// Runs the `count` threads of one threadgroup to their end. With `backwards`, its SIMD groups take
// turns in reverse order, so that a race shows whichever of them it favours.
static void run_threadgroup(int count, bool backwards) {
  for (char* byte = __start_threadgroup_memory; byte < __stop_threadgroup_memory; byte++)
    *byte = -1;  // Bytes of 0xFF read as NaN in every float type.
  const int groups = (count + 31) / 32;
  do {
    for (int i = 0; i < groups; i++) {
      const int first = 32 * (backwards ? groups - 1 - i : i);
      run_simd_group(fibers + first, min(32, count - first));
    }
    for (int i = 1; i < count && !failure; i++)
      if (fibers[i].state != fibers[0].state || fibers[i].site != fibers[0].site)
        failure = "only some threads of a threadgroup reach a barrier";
  } while (!failure && fibers[0].state != DONE);
}

// Runs the kernel over a whole grid, and returns an error message, or null on success. `grid`
// counts threads, so the threadgroups at its edges can be partial.
extern "C" __attribute__((visibility("default"))) const char* dispatch(
    void** buffers, const uint* grid, const uint* group, char* stacks, size_t stack_size) {
  // Metal allows 32 KB, but its shader validation can double what a kernel takes.
  if (__stop_threadgroup_memory - __start_threadgroup_memory > 16384)
    return "threadgroup memory exceeds 16 KB";
  bound = buffers, failure = nullptr;
  const auto fit = [&](int axis) { return (grid[axis] + group[axis] - 1) / group[axis]; };
  const uint3 groups = {fit(0), fit(1), fit(2)};
  for (uint index = 0; index < groups.x * groups.y * groups.z && !failure; index++) {
    const uint3 at = {index % groups.x, index / groups.x % groups.y, index / groups.x / groups.y};
    const uint3 origin = {at.x * group[0], at.y * group[1], at.z * group[2]};
    uint count = 0;
    for (uint z = 0; z < min(group[2], grid[2] - origin.z); z++)
      for (uint y = 0; y < min(group[1], grid[1] - origin.y); y++)
        for (uint x = 0; x < min(group[0], grid[0] - origin.x); x++, count++) {
          const uint3 position = {origin.x + x, origin.y + y, origin.z + z};
          fibers[count] = {{(void*)start, stacks + (count + 1) * stack_size - 8, nullptr},
                           RUNNABLE, 0, {position, {x, y, z}, at, groups, count % 32, count / 32}};
        }
    run_threadgroup(count, index % 2);
  }
  return failure;
}
}  // namespace emulator

// The undefined-behaviour sanitizer calls these handlers. They end the dispatch with an error
// message instead of aborting the process.
#define REPORT(check, message)                         \
  extern "C" void __ubsan_handle_##check##_minimal() { \
    emulator::failure = message;                       \
    emulator::park(emulator::DONE, 0);                 \
  }
REPORT(out_of_bounds, "an array index is out of bounds")
REPORT(type_mismatch, "a load or store is misaligned")
REPORT(add_overflow, "a signed integer overflows")
REPORT(sub_overflow, "a signed integer overflows")
REPORT(mul_overflow, "a signed integer overflows")
REPORT(negate_overflow, "a signed integer overflows")
REPORT(divrem_overflow, "a signed integer overflows")

// In a build that counts loads, the compiler inserts a call of one of these hooks at every load.
// They add up the bytes that are loaded from the addresses [watched.begin, watched.end).
extern "C" {
__attribute__((visibility("default"))) struct { size_t begin, end, bytes; } watched;
}
#define COUNT(size)                                                            \
  extern "C" __attribute__((no_sanitize("coverage"))) void                     \
  __sanitizer_cov_load##size(size_t address) {                                 \
    if (watched.begin <= address && address < watched.end) watched.bytes += size; \
  }
COUNT(1) COUNT(2) COUNT(4) COUNT(8) COUNT(16)
