#error "accelops' emulator does not model torch's CUDA generator"
