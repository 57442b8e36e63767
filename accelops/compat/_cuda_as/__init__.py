"""`accelops run --cuda-as`: a program that is written for CUDA runs on the CPU, or on an NPU.

Every tensor stays a plain CPU tensor. The program is told that it is on a GPU, so that it takes its CUDA paths, while
torch and accelops are told the truth. `_hook.py` calls the `install` of the other files as the program imports torch.
"""
