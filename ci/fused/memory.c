// The memory of a kernel that runs as linalg on the CPU. lowering.py puts a call of `reach` before each load and store.
//
// The kernel never sees a tensor's real address. It gets one whose top bits are the tensor's number, so that an access
// is judged against the tensor that it was meant for, to the byte, however far it strays.

#include <stdint.h>
#include <string.h>

enum { NUMBER_SHIFT = 48, MOST_TENSORS = 64, SCRATCH_BYTES = 1 << 30 };

struct Tensor {
  char* data;
  int64_t bytes;
};

struct Stray {
  int64_t tensor;  // It is 0 while every access has been inside its tensor.
  int64_t offset;
  int64_t writes;
};

struct Stray stray;
int64_t bad_slices;
int64_t most_padding;
static struct Tensor tensors[MOST_TENSORS + 1];
static _Alignas(64) char scratch[SCRATCH_BYTES];
static int64_t scratch_used;
static const int64_t ORIGIN = (int64_t)1 << (NUMBER_SHIFT - 1);  // A negative offset then keeps the tensor's number.

// Gives the address that the kernel is to have for this tensor. Numbers start from 1.
int64_t lend(int64_t number, char* data, int64_t bytes) {
  tensors[number] = (struct Tensor){.data = data, .bytes = bytes};
  return (number << NUMBER_SHIFT) + ORIGIN;
}

void* reach(void* address, int64_t bytes, int64_t writes) {
  static _Alignas(16) char nowhere[16];
  const int64_t number = (int64_t)address >> NUMBER_SHIFT;
  if (number == 0) return address;  // It is in the kernel's own buffers.
  const int64_t offset = (int64_t)address - (number << NUMBER_SHIFT) - ORIGIN;
  const int is_lent = 0 < number && number <= MOST_TENSORS;
  if (is_lent && 0 <= offset && offset + bytes <= tensors[number].bytes) return tensors[number].data + offset;
  if (!stray.tensor) stray = (struct Stray){.tensor = number, .offset = offset, .writes = writes};
  return nowhere;
}

// A mask becomes a slice of a tile. The CPU would skip one of negative size, which means nothing to an NPU's copies.
void check_slice(int64_t start, int64_t size, int64_t extent) {
  bad_slices += size < 0 || (size > 0 && (start < 0 || start + size > extent));
}

// A copy into a tile may leave out the first elements of each row.
void note_padding(int64_t elements, int64_t size, int64_t element_bytes) {
  if (size > 0 && elements * element_bytes > most_padding) most_padding = elements * element_bytes;
}

// A buffer starts as NaN or -1, since an NPU's holds whatever the last program left there.
void* take_buffer(int64_t bytes) {
  char* buffer = scratch + scratch_used;
  scratch_used += (bytes + 63) / 64 * 64;
  if (scratch_used > SCRATCH_BYTES) __builtin_trap();
  return memset(buffer, 0xFF, bytes);
}

void free_buffers(void) { scratch_used = 0; }
