"""Reading and executing the machine code that the vendors' compilers make of the GPU kernels.

`reports` and `waits` read what a compiler says of each kernel. `execution` runs the code that `sass` lists, on the
state in `threads`, by the table in `opcodes` that `integers`, `floats` and `transfers` fill.
"""
