"""The three fused ops inside a training loop of your own."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from aatmatch_fast import Curriculum, ops

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
labels = torch.tensor(digits.target)
labeled, pool = 50, 1400

model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
curriculum = Curriculum(pool, classes=10, epsilon=0.03, floor=0.95)  # A module: put it in your checkpoint.

for _ in range(300):
    index = torch.randint(pool, (128,))
    clean = images[index].requires_grad_()
    logits = model(clean)
    confidence, guess = logits.detach().softmax(1).max(1)

    curriculum.update(logits.detach(), index)  # ops.update_class_counts
    thresholds, step_sizes = curriculum()
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, guess), clean)
    attacked = ops.adversarial_step(clean.detach(), clean.detach(), gradient, guess, step_sizes, radius=0.03)

    loss = F.cross_entropy(model(images[:labeled]), labels[:labeled])
    loss = loss + ops.masked_cross_entropy(model(attacked), guess, confidence, thresholds)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

error = 100 * (model(images[pool:]).argmax(1) != labels[pool:]).float().mean().item()
print(f"test error {error:.1f}%")
