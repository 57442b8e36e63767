"""Move a feature map by a known shift, and read that shift back from the cost volume."""

import torch

import accelops

RADIUS = 4
torch.manual_seed(0)
first = torch.randn(1, 32, 40, 56, device=accelops.backend().device)
second = first.roll(shifts=(3, -2), dims=(2, 3))  # 3 pixels down, 2 to the left

volume = accelops.correlation(first, second, max_displacement=RADIUS)  # (1, 9, 9, 40, 56)
best = int(volume.mean(dim=(0, 3, 4)).argmax())
dy, dx = (step - RADIUS for step in divmod(best, 2 * RADIUS + 1))
print(f"shift: dy={dy}, dx={dx}")
