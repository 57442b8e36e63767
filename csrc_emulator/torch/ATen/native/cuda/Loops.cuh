#error "accelops' emulator does not model torch's gpu_kernel; launch a kernel of your own"
