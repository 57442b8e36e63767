"""Train a small discriminator on its R1 penalty: the squared gradient of its logits by its images."""

import torch
import torch.nn.functional as F

import accelops
from accelops import conv2d_gradfix

torch.manual_seed(0)
device = accelops.backend().device
images = torch.randn(4, 3, 32, 32, device=device, requires_grad=True)
dense = torch.randn(16, 3, 3, 3, device=device, requires_grad=True)
depthwise = torch.randn(16, 1, 3, 3, device=device, requires_grad=True)
optimizer = torch.optim.SGD([dense, depthwise], lr=0.5)

for step in range(3):
    features = F.leaky_relu(conv2d_gradfix.conv2d(images, dense, padding=1), 0.2)
    logits = conv2d_gradfix.conv2d(features, depthwise, stride=2, groups=16).mean(dim=(1, 2, 3))

    with conv2d_gradfix.no_weight_gradients():  # This pass needs only the images' gradient.
        (grad,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
    penalty = grad.square().sum(dim=(1, 2, 3)).mean()

    optimizer.zero_grad()
    penalty.backward()
    optimizer.step()
    print(f"step {step}: R1 penalty {penalty.item():.5f}")
