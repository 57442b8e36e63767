"""Checks of the Triton kernels that need no device. docs/triton.md says what each of them shows."""
