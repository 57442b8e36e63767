// A map of four axes, with channels last, as the bilinear loops need it: of T, with adjacent channels.
#pragma once

#include "launch.h"
#include "tensor.h"

namespace accelops::bilinear {

// Whether they can take this map as it is.
template <class T>
bool direct(const Tensor& map) {
  return map.holds<T>() && (map.strides[3] == 1 || map.shape[3] == 1);
}

template <class T>
Index staged_bytes(const Tensor& map) {
  return map.elements() * sizeof(T);
}

// A dense map of T in workspace, with the shape of `map`.
template <class T>
Tensor staging(const Launch& launch, Tensor map) {
  map.data = launch.call.workspace;
  map.dtype = kDtype<T>;
  for (Index axis = 3, stride = 1; axis >= 0; --axis) {
    map.strides[axis] = stride;
    stride *= map.shape[axis];
  }
  return map;
}

// Each pixel is read for many taps, so converting it once beats converting it on the way. The copy goes through the
// map in the order of its memory.
template <class T>
Tensor staged_copy(Launch& launch, const Tensor& map) {
  const Tensor copy = staging<T>(launch, map);
  const Index height = map.shape[1], width = map.shape[2], channels = map.shape[3], runs = ceil_div(width, 64);
  const bool by_rows = map.strides[1] >= map.strides[2];
  launch.parallel_runs(map.shape[0] * height * runs, [&] {
    return [&](Index item) {
      const Index place = peel(item, height * runs);
      const Index n = item;
      const Index y = by_rows ? place / runs : place % height;
      const Range run = piece(width, runs, by_rows ? place % runs : place / height);
      const Tile tile{map.at(n, y, run.begin), run.size(), map.strides[2], channels, map.strides[3]};
      map.read(tile, static_cast<T*>(copy.data) + copy.at(n, y, run.begin), channels);
    };
  });
  return copy;
}

}  // namespace accelops::bilinear
