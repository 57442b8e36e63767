// Switching stacks. `swapcontext` makes a system call each time, and is some 70 times slower.
#pragma once

#include <cstdint>

// Saves this fiber's registers on its stack and that in `from`, and goes on with the fiber whose stack is `to`.
extern "C" void accelops_switch_fiber(void** from, void* to);

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .hidden accelops_switch_fiber
accelops_switch_fiber:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  pop %\name
  .endr
  ret
  .popsection
)");
constexpr int kFrameWords = 8, kReturnWord = 6;  // one more word than is popped, as after a call
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .hidden accelops_switch_fiber
  .balign 4
accelops_switch_fiber:
  .irp name, d8, d9, d10, d11, d12, d13, d14, d15, x19, x20, x21, x22, x23, x24, x25, x26, x27, x28, x29, x30
  str \name, [sp, -16]!
  .endr
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  .irp name, x30, x29, x28, x27, x26, x25, x24, x23, x22, x21, x20, x19, d15, d14, d13, d12, d11, d10, d9, d8
  ldr \name, [sp], 16
  .endr
  ret
  .popsection
)");
constexpr int kFrameWords = 40, kReturnWord = 0;
#else
#error "the emulator runs on x86-64 and aarch64"
#endif

// A stack that starts `entry` when it is switched to. `top` is aligned to 16 bytes, and `entry` never returns.
inline void* new_fiber(char* top, void (*entry)()) {
  uintptr_t* const frame = reinterpret_cast<uintptr_t*>(top) - kFrameWords;
  frame[kFrameWords - 1] = 0;  // A backtrace ends here.
  frame[kReturnWord] = reinterpret_cast<uintptr_t>(entry);
  return frame;
}
