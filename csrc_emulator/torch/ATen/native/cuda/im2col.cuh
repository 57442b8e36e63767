#error "accelops' emulator does not model torch's im2col kernels; call at::im2col"
