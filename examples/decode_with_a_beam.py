"""Decode one step at a time while the beams are reordered, and compare with the whole sequence in one call."""

import torch

import accelops

BEAMS, CHANNELS = 4, 64
torch.manual_seed(0)
device = accelops.backend().device
layer = accelops.nn.DynamicconvLayer(CHANNELS, kernel_size=7, weight_softmax=True, num_heads=4).to(device).eval()

state = {}
inputs = outputs = torch.empty(0, BEAMS, CHANNELS, device=device)
with torch.no_grad():
    for _ in range(20):
        step = torch.randn(1, BEAMS, CHANNELS, device=device)
        inputs, outputs = torch.cat([inputs, step]), torch.cat([outputs, layer(step, incremental_state=state)])

        survivors = torch.randint(BEAMS, (BEAMS,), device=device)  # A real search ranks them by score.
        layer.reorder_incremental_state(state, survivors)
        inputs, outputs = inputs[:, survivors], outputs[:, survivors]

    print(f"largest difference from the whole sequence: {(outputs - layer(inputs)).abs().max():.1e}")
