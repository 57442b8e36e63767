#error "accelops' emulator does not model CUDA graphs"
