"""Each paper's loss and state update in float64 NumPy, row by row where that is plainer.

Each takes the step `x`, the settings `s` and its own `state`, which it updates, and gives the loss terms and the
mask. `x.live` is the network that the gradient reaches and `x.fixed` the same one behind a stop-gradient.
"""

from collections import deque

import numpy as np
import torch
from scipy.special import log_softmax, softmax, xlogy

C, POOL, LABEL_COUNTS = 3, 12, np.array([1, 2, 3])


class Network:
    def __init__(self, weights):
        self.weights = weights

    def linear(self, name, inputs):
        return inputs @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def features(self, images):
        return np.tanh(self.linear("1", (images.reshape(len(images), -1) - 0.5) / 0.25))

    def __call__(self, images):
        return softmax(self.linear("3", self.features(images)), axis=1)

    def input_gradient(self, images, targets):
        """Of the summed H(targets, p), which is also that of KL(targets ‖ p)."""
        hidden = (self(images) - targets) @ self.weights["3.weight"] * (1 - self.features(images) ** 2)
        return (hidden @ self.weights["1.weight"] / 0.25).reshape(images.shape)

    def embed(self, images):
        hidden = self.linear("project.0", self.features(images))
        z = self.linear("project.2", np.where(hidden > 0, hidden, 0.1 * hidden))
        return z / np.linalg.norm(z, axis=1, keepdims=True)


def H(targets, predicted):
    return -xlogy(targets, predicted).sum(1)


def norm(weights):
    return weights / weights.sum(-1, keepdims=True)


def hard(predicted):
    return np.eye(C)[predicted.argmax(1)]


def ramp(x, s):
    rise = min(1, x.progress / s.ramp_up, x.step / s.ramp_steps if s.ramp_steps else 1)
    return rise if s.ramp == "linear" else np.exp(-5 * (1 - rise) ** 2)


def labeled_loss(x):
    return H(np.eye(C)[x.labels], x.live(x.labeled[0])).mean()


def pseudo_label_loss(x, weights, view=1):
    return (weights * H(hard(x.fixed(x.unlabeled[0])), x.live(x.unlabeled[view]))).mean()


def normal_draw(x, shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(x.step)).numpy()


def mix(x, images, targets, alpha):
    torch.manual_seed(x.step)
    concentration = torch.full((len(images),), alpha, dtype=torch.float64)
    shares = torch.distributions.Beta(concentration, concentration).sample().numpy()
    partners = torch.rand(len(images), dtype=torch.float64).numpy().argsort()
    rows = list(enumerate(zip(np.maximum(shares, 1 - shares), partners, strict=True)))
    return (np.stack([own * part[i] + (1 - own) * part[j] for i, (own, j) in rows]) for part in (images, targets))


def supervised(x, s, state):
    return {"supervised": labeled_loss(x)}, None


def laine_step(x, s):
    """The unlabeled views' predictions, the cross-entropy and the consistency weight."""
    views = np.concatenate(x.labeled + x.unlabeled)
    predicted = x.live(np.clip(views + s.noise * normal_draw(x, views.shape), 0, 1))
    labels = x.pool_labels if s.mixed_batch else x.labels
    entropy = -sum(np.log(predicted[row, label]) for row, label in enumerate(labels) if label >= 0) / len(labels)
    weight = s.weight * ramp(x, s) * (LABEL_COUNTS.sum() / POOL if s.scale_by_labels else 1)
    return np.split(predicted[len(x.labels) :], len(x.unlabeled)), entropy, weight


def pi(x, s, state):
    (z, other), entropy, weight = laine_step(x, s)
    return {"supervised": entropy, "consistency": weight * ((z - other) ** 2).sum() / (C * len(z))}, None


def temporal_ensembling(x, s, state):
    (z,), entropy, weight = laine_step(x, s)
    ensemble, visits = state.setdefault("ensemble", np.zeros((POOL, C))), state.setdefault("_visits", np.zeros(POOL))
    squares = sum(
        ((z[row] - ensemble[image] / (1 - s.decay ** visits[image])) ** 2).sum()
        for row, image in enumerate(x.index)
        if visits[image]
    )
    for image, latest in dict(zip(x.index, z, strict=True)).items():
        ensemble[image] = s.decay * ensemble[image] + (1 - s.decay) * latest
        visits[image] += 1
    return {"supervised": entropy, "consistency": weight * squares / (C * len(z))}, None


def pseudo_label(x, s, state):
    mask = x.fixed(x.unlabeled[0]).max(1) >= s.tau
    return {"supervised": labeled_loss(x), "unlabeled": s.weight * ramp(x, s) * pseudo_label_loss(x, mask, 0)}, mask


def mean_teacher(x, s, state):
    squares = (x.live(x.unlabeled[0]) - x.teacher(x.unlabeled[1])) ** 2
    return {"supervised": labeled_loss(x), "consistency": s.weight * ramp(x, s) * squares.mean()}, None


def vat(x, s, state):
    def scaled(directions, size):
        return np.stack([size * d / np.sqrt((d**2).mean()) for d in directions])

    images = np.concatenate(x.labeled + x.unlabeled)
    p, d = x.fixed(images), normal_draw(x, images.shape)
    for _ in range(s.iterations):
        d = x.fixed.input_gradient(images + scaled(d, s.xi), p)
    divergence = H(p, x.live(images + scaled(d, s.epsilon))) - H(p, p)
    return {
        "supervised": labeled_loss(x),
        "consistency": s.weight * ramp(x, s) * divergence.mean(),
        "entropy": s.entropy_weight * H(x.live(images), x.live(images)).mean(),
    }, None


def mixed_up(x, s, guess):
    targets = np.concatenate([np.eye(C)[x.labels]] + [guess] * len(x.unlabeled))
    images, targets = mix(x, np.concatenate(x.labeled + x.unlabeled), targets, s.alpha)
    predicted, rows = x.live(images), len(x.labels)
    return H(targets[:rows], predicted[:rows]).mean(), targets[rows:], predicted[rows:]


def mixmatch(x, s, state):
    guess = norm(np.mean([x.fixed(view) for view in x.unlabeled], axis=0) ** (1 / s.temperature))
    labeled, targets, predicted = mixed_up(x, s, guess)
    squares = ((targets - predicted) ** 2).sum() / (C * len(targets))
    return {"supervised": labeled, "unlabeled": s.weight * ramp(x, s) * squares}, None


def aligned(x, s, state, prior):
    predicted, window = x.fixed(x.unlabeled[0]), state.setdefault("_window", deque(maxlen=s.window))
    window.append(predicted.mean(0))
    state.setdefault("align.recent", np.zeros((s.window, C)))[x.step % s.window] = window[-1]
    return norm(predicted * prior / np.mean(window, axis=0))


def remixmatch(x, s, state):
    guess = norm(aligned(x, s, state, norm(LABEL_COUNTS)) ** (1 / s.temperature))
    labeled, targets, predicted = mixed_up(x, s, guess)
    turns = [0, 0, 1, 1, 2, 2, 3, 3]
    rotated = np.stack([np.rot90(image, turn, (1, 2)) for image, turn in zip(x.unlabeled[1], turns, strict=True)])
    rotation = softmax(x.live.linear("rotation_head", x.live.features(rotated)), axis=1)
    return {
        "supervised": labeled,
        "unlabeled": s.weight * ramp(x, s) * H(targets, predicted).mean(),
        "unmixed": s.unmixed_weight * ramp(x, s) * H(guess, x.live(x.unlabeled[1])).mean(),
        "rotation": s.rotation_weight * H(np.eye(4)[turns], rotation).mean(),
    }, None


def uda(x, s, state):
    predicted = x.fixed(x.unlabeled[0])
    mask = predicted.max(1) >= s.tau
    losses = mask * H(norm(predicted ** (1 / s.temperature)), x.live(x.unlabeled[1]))
    return {"supervised": labeled_loss(x), "unlabeled": s.weight * losses.mean()}, mask


def comatch(x, s, state):
    p, z = aligned(x, s, state, 1), x.fixed.embed(x.unlabeled[0])
    memory, q = state.setdefault("_memory", deque(maxlen=s.memory)), p
    if len(memory) == s.memory:
        past = np.concatenate(memory)
        affinity = norm(np.exp(z @ past[:, C:].T / s.temperature))
        q = s.alpha * p + (1 - s.alpha) * affinity @ past[:, :C]
    memory.append(np.block([[np.eye(C)[x.labels], x.fixed.embed(x.labeled[0])], [p, z]]))
    state.setdefault("bank", np.zeros((s.memory, *memory[0].shape)))[x.step % s.memory] = memory[-1]

    mask, rows = q.max(1) >= s.tau, range(len(q))
    graph = np.array([[1 if b == j else q[b] @ q[j] for j in rows] for b in rows])
    graph[graph < s.edge_threshold] = 0
    similarity = x.live.embed(x.unlabeled[1]) @ x.live.embed(x.unlabeled[2]).T / s.temperature
    return {
        "supervised": labeled_loss(x),
        "unlabeled": s.weight * (mask * H(q, x.live(x.unlabeled[1]))).mean(),
        "contrastive": -s.contrastive_weight * (norm(graph) * log_softmax(similarity, axis=1)).sum(1).mean(),
    }, mask


def fixmatch(x, s, state):
    mask = x.fixed(x.unlabeled[0]).max(1) >= s.tau
    return {"supervised": labeled_loss(x), "unlabeled": s.weight * pseudo_label_loss(x, mask)}, mask


def flexmatch(x, s, state):
    table, predicted = state.setdefault("table", np.full(POOL, -1)), x.fixed(x.unlabeled[0])
    sigma = np.array([(table == c).sum() for c in range(C)])
    beta = sigma / max(sigma.max(), (table == -1).sum())
    mask = predicted.max(1) >= (s.tau * beta / (2 - beta))[predicted.argmax(1)]
    for image, row in zip(x.index, predicted, strict=True):
        if row.max() > s.tau:
            table[image] = row.argmax()
    state["counts"] = np.array([(table == c).sum() for c in range(C)])
    return {"supervised": labeled_loss(x), "unlabeled": s.weight * pseudo_label_loss(x, mask)}, mask


def running(state, name, start, latest, x, s):
    decay = min(s.decay, (x.step + 1) / (x.step + 10)) if s.decay_warmup else s.decay
    state[name] = decay * state.get(name, start) + (1 - decay) * latest
    return state[name]


def freematch(x, s, state):
    q, strong = x.fixed(x.unlabeled[0]), x.live(x.unlabeled[1])
    tau = running(state, "confidence", 1 / C, q.max(1).mean(), x, s)
    p = running(state, "prediction", 1 / C, q.mean(0), x, s)
    h = running(state, "histogram", 1 / C, hard(q).mean(0), x, s)
    mask = q.max(1) >= (p / p.max() * tau)[q.argmax(1)]
    p_bar, h_bar = strong[mask].sum(0) / len(q), hard(strong[mask]).sum(0) / len(q)
    present = h_bar > 0
    fairness = (norm(p / h)[present] * np.log(norm(p_bar[present] / h_bar[present]))).sum()
    return {
        "supervised": labeled_loss(x),
        "unlabeled": s.weight * pseudo_label_loss(x, mask),
        "fairness": s.fairness_weight * fairness,
    }, mask


def softmatch(x, s, state):
    p = x.fixed(x.unlabeled[0])
    mean = running(state, "mean", 1 / C, p.max(1).mean(), x, s)
    variance = running(state, "variance", 1, p.max(1).var() * len(p) / (len(p) - 1), x, s) / s.sigmas**2
    confidence = norm(p * (1 / C) / running(state, "prediction", 1 / C, p.mean(0), x, s)).max(1)
    weights = np.where(confidence < mean, np.exp(-((confidence - mean) ** 2) / (2 * variance)), 1)
    return {"supervised": labeled_loss(x), "unlabeled": s.weight * pseudo_label_loss(x, weights)}, weights


def aatmatch(x, s, state):
    table = state.setdefault("curriculum.table", np.full(POOL, -1))
    for image, row in zip(x.index, x.teacher(x.unlabeled[0]), strict=True):
        table[image] = row.argmax() if row.max() > s.tau else -1
    sigma = state["curriculum.counts"] = np.array([(table == c).sum() for c in range(C)])
    beta, q = sigma / max(sigma.max(), 1), x.fixed(x.unlabeled[0])
    mask = q.max(1) >= s.tau * beta[q.argmax(1)]
    weights = mask * (1 - np.exp(-s.k * q.max(1) / q.max()))

    def attacked_loss(clean, targets):
        images, sizes = clean, (s.epsilon * targets @ beta).reshape(-1, 1, 1, 1)
        for _ in range(s.attack_steps):
            images = images + sizes * np.sign(x.fixed.input_gradient(images, targets))
            images = images.clip(clean - s.radius, clean + s.radius).clip(0, 1)
        return H(targets, x.live(images))

    return {
        "supervised": labeled_loss(x),
        "unlabeled": pseudo_label_loss(x, weights),
        "supervised_adversarial": attacked_loss(x.labeled[0], np.eye(C)[x.labels]).mean(),
        "unlabeled_adversarial": (weights * attacked_loss(x.unlabeled[0], hard(q))).mean(),
    }, mask
