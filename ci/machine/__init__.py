"""Reading and executing the machine code that the vendors' compilers make of the GPU kernels."""
