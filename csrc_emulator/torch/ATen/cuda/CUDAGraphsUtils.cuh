#error "accelops' emulator does not model CUDA graphs, or torch's CUDA generator"
