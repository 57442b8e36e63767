// A kernel may touch a tensor's storage if the extension has taken a pointer into it, and for as long as it lives.
//
// `_extension_headers.py` has each of a tensor's `data_ptr` members call these functions.
#pragma once

#include <c10/core/TensorImpl.h>
#include <emulator.h>

#include <map>
#include <mutex>

namespace emulator {

// The references are weak, so the memory is freed when it would be on a GPU.
struct Storages {
  std::mutex lock;
  std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> seen;
  size_t crowded = 64;  // Host code may take pointers without ever launching a kernel.

  void drop_freed() {
    for (auto each = seen.begin(); each != seen.end();) {
      each = each->second.expired() ? seen.erase(each) : std::next(each);
    }
    crowded = 2 * seen.size() + 64;
  }
};

inline Storages& storages() {
  static Storages* const all = new Storages;  // It is never destroyed, since Python may be gone by then.
  return *all;
}

// This takes no strong reference, which could wait for Python's lock while it holds the device's.
inline void allow_live_storages() {
  const std::lock_guard<std::mutex> held(storages().lock);
  storages().drop_freed();
  forget();
  for (const auto& [storage, reference] : storages().seen) allow(storage->data(), storage->nbytes());
}

inline void announce(const c10::TensorImpl& tensor) {
  if (!tensor.has_storage()) return;  // Torch has its own message for that.
  TORCH_CHECK(tensor.is_cpu(), "an emulated extension takes CPU tensors, but one is on ", tensor.device());
  const std::lock_guard<std::mutex> held(storages().lock);
  if (storages().seen.size() > storages().crowded) storages().drop_freed();
  storages().seen.emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage().getWeakStorageImpl());
  before_launch = allow_live_storages;
}

inline void expect_dtype(c10::ScalarType found, c10::ScalarType expected) {
  const bool same = found == expected || c10::toUnderlying(found) == expected;
  TORCH_CHECK(same, "expected scalar type ", expected, " but found ", found);
}

}  // namespace emulator
