// What the emulator does not model, but code often names without using it. Only a call is an error.
#pragma once

#include "emulator.h"

#define EMULATOR_REFUSED(Result, name, what) \
  template <class... Arguments>              \
  EMULATOR_REFUSES(what)                     \
  Result name(const Arguments&...);

// Textures and surfaces

using cudaTextureObject_t = unsigned long long;
using cudaSurfaceObject_t = unsigned long long;

#define EMULATOR_REFUSED_READ(name, what) \
  template <class T, class... Arguments>  \
  EMULATOR_REFUSES(what)                  \
  T name(const Arguments&...);
EMULATOR_REFUSED_READ(tex1D, "textures")
EMULATOR_REFUSED_READ(tex1Dfetch, "textures")
EMULATOR_REFUSED_READ(tex2D, "textures")
EMULATOR_REFUSED_READ(tex3D, "textures")
EMULATOR_REFUSED_READ(surf1Dread, "surfaces")
EMULATOR_REFUSED_READ(surf2Dread, "surfaces")
EMULATOR_REFUSED_READ(surf3Dread, "surfaces")
#undef EMULATOR_REFUSED_READ
EMULATOR_REFUSED(void, surf1Dwrite, "surfaces")
EMULATOR_REFUSED(void, surf2Dwrite, "surfaces")
EMULATOR_REFUSED(void, surf3Dwrite, "surfaces")
