#error "accelops' emulator does not model torch's wrappers of CUB; include <cub/cub.cuh>"
