"""The documented equations, literally, in float64 NumPy: an oracle that shares nothing with the package.

Each function takes the starting weight and a list of gradients, and returns the final weight.
"""

import numpy as np


def caution(m, g):
    agrees = m * g > 0
    return agrees / max(agrees.sum() / max(np.count_nonzero(g), 1), 0.25)


def adamw(p, grads, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, cautious=False, amsgrad=False,
          maximize=False):  # fmt: skip
    m = v = most = 0.0
    for t, g in enumerate(grads, 1):
        g = -g if maximize else g
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        most = np.maximum(most, v)
        step = m / (1 - betas[0] ** t) / (np.sqrt((most if amsgrad else v) / (1 - betas[1] ** t)) + eps)
        p = p * (1 - lr * weight_decay) - lr * step * (caution(m, g) if cautious else 1)
    return p


def came(p, grads, lr, betas=(0.9, 0.999, 0.9999), eps=(1e-30, 1e-16), clip_threshold=1.0, weight_decay=0.0,
         factoring="matrix", weight_decouple=True, fixed_decay=False, ams_bound=False,
         bias_correction=False, cautious=False, step_limit=None):  # fmt: skip
    step_limit = step_limit or np.inf
    shape = p.shape
    if factoring == "matrix" and shape[2:] == (1, 1):
        p = p.reshape(shape[:2])
    if factoring == "rows" and p.ndim > 2:
        p = p.reshape(shape[0], -1)
    factored = p.ndim == 2 or (p.ndim > 2 and factoring == "trailing")
    averages = dict.fromkeys(["R", "C", "R'", "C'", "v", "m"], 0.0)
    most = 0.0

    def ema(name, value, beta):
        averages[name] = beta * averages[name] + (1 - beta) * value
        return averages[name]

    def outer(names, value, beta):
        rows = ema(names[0], value.mean(-1, keepdims=True), beta)
        return rows * ema(names[1], value.mean(-2, keepdims=True), beta) / rows.mean(-2, keepdims=True)

    for t, g in enumerate(grads, 1):
        c1, c2, c3 = (1 - beta**t if bias_correction else 1 for beta in betas)
        g = g.reshape(p.shape) + (0 if weight_decouple else weight_decay * p)
        v = outer("RC", g**2 + eps[0], betas[1]) if factored else ema("v", g**2 + eps[0], betas[1])
        most = np.maximum(most, v)
        u = g / np.sqrt((most if ams_bound else v) / c2)
        u = u / max(1, np.sqrt((u**2).mean()) / clip_threshold)
        m = ema("m", u, betas[0])
        step = m / np.sqrt(outer(["R'", "C'"], (u - m) ** 2 + eps[1], betas[2]) / c3) if factored else m
        step = np.clip(step / c1 * (caution(m, g) if cautious else 1), -step_limit, step_limit)
        p = p * (1 - weight_decouple * weight_decay * (1 if fixed_decay else lr)) - lr * step
    return p.reshape(shape)


MUON_STEPS = [
    (7.377, -19.2213, 12.8168),
    (3.9819, -3.0229, 0.5873),
    (3.7815, -2.8146, 0.5436),
    (2.8251, -1.9382, 0.3849),
]


def muon(p, grads, lr, weight_decay=0.0, momentum=0.95, nesterov=True, ns_steps=None, cautious=True,
         normalize_rows=True, adamw_betas=(0.9, 0.999), adamw_eps=1e-8, split=1):  # fmt: skip
    if p.ndim < 2 or min(len(p), p.size // len(p)) < 4 or (p.ndim > 2 and p.shape[1] == 1):
        return adamw(p, grads, lr, adamw_betas, adamw_eps, weight_decay, cautious)

    def orthogonal(x):
        """By what the iteration does to the singular values, and so without any of its products."""
        left, values, right = np.linalg.svd(x, full_matrices=False)
        values = values / (np.linalg.norm(values, 2 if ns_steps else 4) or 1)
        for a, b, c in [(3.4445, -4.775, 2.0315)] * ns_steps if ns_steps else MUON_STEPS:
            values = a * values + b * values**3 + c * values**5
        return 0.2 * np.sqrt(max(x.shape)) * (left * values) @ right

    m = rows = 0.0
    cuts = split if isinstance(split, int) else np.cumsum(split)[:-1]
    for g in (g.reshape(len(p), -1) for g in grads):
        m = momentum * m + (1 - momentum) * g
        u = (1 - momentum) * g + momentum * m if nesterov else m
        d = np.concatenate([orthogonal(part) for part in np.split(u, cuts)])
        if normalize_rows:
            rows = 0.95 * rows + 0.05 * (d**2).mean(1, keepdims=True)
            even = d / (np.sqrt(rows) + 1e-10)
            d = even * np.linalg.norm(d) / (np.linalg.norm(even) or 1)
        p = p * (1 - lr * weight_decay) - lr * (d * (caution(d, g) if cautious else 1)).reshape(p.shape)
    return p


def lion(p, grads, lr, betas=(0.9, 0.99), weight_decay=0.0):
    m = 0.0
    for g in grads:
        p = p * (1 - lr * weight_decay) - lr * np.sign(betas[0] * m + (1 - betas[0]) * g)
        m = betas[1] * m + (1 - betas[1]) * g
    return p


def cadamw(p, grads, lr, beta=0.965, weight_decay=3e-2):
    m = 0.0
    for g in grads:
        m = beta * m + (1 - beta) * g
        p = p * (1 - lr * weight_decay) - lr * np.sign(m)
    return p


def dowg(p, grads, r_epsilon, clip=0.5, lr=1.0, weight_decay=0.0, eps=0.0):
    start, r, v = p, r_epsilon, 0.0
    for g in grads:
        g = g if clip is None else g.clip(-clip, clip)
        r = max(r, np.linalg.norm(p - start))
        v += r**2 * (g**2).sum()
        if v > 0:
            p = p - lr * r**2 / (np.sqrt(v) + eps) * (g + weight_decay * p)
    return p


def lars(p, grads, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, max_unorm=0.02,
         percentile_clipping=100):  # fmt: skip
    m, norms = None, []
    for g in grads:
        norms.append(np.linalg.norm(g))
        g = g * min(1, np.percentile(norms[-100:], percentile_clipping) / norms[-1])
        d = g + weight_decay * p
        m = d if m is None or momentum == 0 else momentum * m + (1 - dampening) * d
        u = d + momentum * m if nesterov else m
        allowed = max_unorm * np.linalg.norm(p)
        p = p - lr * (min(1, allowed / np.linalg.norm(u)) if allowed else 1) * u
    return p


BY_ALGORITHM = dict(CAME=came, Muon=muon, AdamW=adamw, Lion=lion, CAdamW=cadamw, DoWG=dowg, LARS=lars)
