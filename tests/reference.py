"""BCOS written out formula by formula in float64, sharing no code with the library."""

import numpy as np


def newton_schulz(matrix):
    x = matrix.reshape(len(matrix), -1)
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x) / np.linalg.norm(x)
    for _ in range(5):
        gram = x @ x.conj().T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if tall else x).reshape(matrix.shape)


def lower_median(values):
    values = np.sort(values[values > 0])
    return values[(len(values) - 1) // 2] if len(values) else 0.0


def surge_limit(squares, c):
    """Of each square, or infinity if the whole gradient has not surged."""
    limit = 64 * np.mean(c)
    surges = all(lower_median(squares.mean(axis=axis)) > limit for axis in (0, 1))
    return limit if surges and limit > 0 else np.inf


def spike_limit(squares, r, c):
    """L, given the averages r and c without their bias, or infinity if there is no spike."""
    usual = max(np.mean(c), *(lower_median(squares.mean(axis=axis)) for axis in (0, 1)))
    largest = np.max(r) * np.max(c) / np.mean(c) if np.any(c) else 0.0
    limit = 2 * squares.size * usual + 100 * largest
    return limit if all(squares.sum(axis=axis).max() > limit for axis in (0, 1)) else np.inf


def limited_means(squares, limit):
    """Over each row, and over each column."""
    return (
        np.minimum(squares.sum(axis=axis, keepdims=True), limit) / squares.shape[axis]
        for axis in (1, 0)
    )


class Reference:
    """One parameter, as a real array `x`."""

    def __init__(
        self,
        x,
        lr=1e-3,
        beta=0.9,
        beta2=None,
        eps=1e-6,
        weight_decay=0.1,
        decoupled_weight_decay=True,
        maximize=False,
        mode="c",
        block="coordinate",
        direction=None,
        signal_fraction=False,
        real_parts=False,  # whether x is a complex parameter, with a last axis for its parts
    ):
        self.real_parts = real_parts
        self.x = np.asarray(x).astype(np.float64)
        self.lr, self.beta, self.beta2, self.eps = lr, beta, beta2, eps
        self.decay, self.decoupled, self.maximize = weight_decay, decoupled_weight_decay, maximize
        self.mode = mode
        self.transform = newton_schulz if direction == "spectral" else direction or (lambda d: d)
        row = int(np.prod(self.x.shape[1:]))
        length = {"coordinate": 1, "row": row, "tensor": self.x.size}.get(block, block)
        self.block_of = np.arange(self.x.size) // max(length, 1)
        self.m = self.v = None
        self.signal_fraction, self.t, self.q, self.s = signal_fraction, 0, 0.0, 1.0

    def mean(self, values):
        """Each element's block mean."""
        sums = np.bincount(self.block_of, np.ravel(values))
        return (sums / np.bincount(self.block_of))[self.block_of].reshape(self.x.shape)

    def step(self, gradient):
        alpha, beta, mean = self.lr, self.beta, self.mean
        g = np.asarray(gradient).astype(np.float64) * (-1 if self.maximize else 1)
        if not self.decoupled:
            g = g + self.decay * self.x
        if self.mode != "m":
            g = self.transform(g)
        if self.mode == "adam":
            return self.adam_step(g)
        m = g if self.m is None else self.m
        m_t = beta * m + (1 - beta) * g
        beta2 = beta if self.beta2 is None else self.beta2

        def averaged(square):
            return beta2 * (square if self.v is None else self.v) + (1 - beta2) * square

        match self.mode:
            case "g" | "ratio":
                d = g
                v = averaged(mean(d**2))
            case "m":
                d = self.transform(m_t)
                v = averaged(mean(d**2))
            case "c" if self.beta2 is None:
                d = m_t
                v = beta * (2 - beta) * mean(m**2) + (1 - beta) ** 2 * mean(g**2)
            case "c":
                d = m_t
                v = beta2 * mean(m**2) + (1 - beta2) * mean(g**2)
            case "c-full":
                d = m_t
                v = (
                    beta**2 * mean(m**2)
                    + 2 * beta * (1 - beta) * mean(m * m_t)
                    + (1 - beta) ** 2 * mean(g**2)
                )
            case _:
                raise NotImplementedError(f"write the formula of mode {self.mode!r} here")

        if self.mode == "ratio":
            above, below = np.sqrt(mean(m_t**2)) * d, v + self.eps**2
        else:
            above, below = d, np.sqrt(v) + self.eps
        update = np.divide(above, below, out=np.zeros_like(self.x), where=below != 0)
        if self.signal_fraction and self.x.size:
            update = self.s * update
            self.t += 1
            self.q += max(0.01, 1 / self.t) * (np.mean(g**2) - self.q)
            self.s = np.sqrt(min(1, np.mean(m_t**2) / self.q)) if self.q else 0.0
        shrink = 1 - alpha * self.decay if self.decoupled else 1
        self.x, self.m, self.v = shrink * self.x - alpha * update, m_t, v
        return self.x

    def adam_step(self, g):
        beta, beta2 = self.beta, 0.999 if self.beta2 is None else self.beta2
        shape = self.x.shape
        cuts = [(np.prod(shape[:k]), np.prod(shape[k:])) for k in range(1, len(shape))]
        matrix = min((cut for cut in cuts if min(cut) > 1), key=sum, default=None)
        if self.m is None:
            self.m = self.v = self.r = self.c = 0.0
        self.t += 1
        self.m = beta * self.m + (1 - beta) * g
        if matrix is None or self.real_parts:
            self.v = v = beta2 * self.v + (1 - beta2) * g**2
            d, bound = self.m / (1 - beta**self.t), np.inf
        else:
            squares = g.reshape(matrix) ** 2
            factored = self.r * self.c / np.mean(self.c) if np.any(self.c) else 0.0
            v = (beta2 * factored + (1 - beta2) * squares).reshape(shape)
            held = 1 - beta2 ** max(self.t - 1, 1)
            r, c = limited_means(squares, spike_limit(squares, self.r / held, self.c / held))
            self.r, self.c = beta2 * self.r + (1 - beta2) * r, beta2 * self.c + (1 - beta2) * c
            d, bound = (beta * self.m + (1 - beta) * g) / (1 - beta ** (self.t + 1)), 2
        below = np.sqrt(v / (1 - beta2**self.t)) + self.eps
        update = np.divide(d, below, out=np.zeros_like(self.x), where=below != 0)
        if bound == 2:
            longest = 10 * below * (1 - beta ** (self.t + 1))
            self.m = np.clip(self.m, -longest, longest)
        shrink = 1 - self.lr * self.decay if self.decoupled else 1
        self.x = shrink * self.x - self.lr * np.clip(update, -bound, bound)
        return self.x


MINIMAX = [(8.14, -23.0368, 16.3967), (3.8518, -2.764, 0.5084), (3.1586, -2.2837, 0.4577)]


def minimax(matrix):
    """The three quintics, applied to the singular values themselves."""
    u, sigma, vh = np.linalg.svd(matrix, full_matrices=False)
    sigma = sigma / np.sum(sigma**8) ** (1 / 8)
    for a, b, c in MINIMAX:
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    return u * sigma @ vh


class MatrixReference:
    """One matrix `x`, with a row for each output. With a `gain` the step is the factored one."""

    def __init__(
        self,
        x,
        lr=1e-3,
        beta=0.9,
        beta2=None,
        eps=0.0,
        weight_decay=0.1,
        decoupled_weight_decay=True,
        maximize=False,
        gain=None,
    ):
        self.x = np.asarray(x).astype(np.float64)
        beta2 = max(0.95, beta) if beta2 is None else beta2
        self.lr, self.beta, self.beta2, self.eps, self.gain = lr, beta, beta2, eps, gain
        self.decay, self.decoupled, self.maximize = weight_decay, decoupled_weight_decay, maximize
        self.averages = {}

    def averaged(self, name, value, beta):
        self.averages[name] = beta * self.averages.get(name, value) + (1 - beta) * value
        return self.averages[name]

    def step(self, gradient):
        g = np.asarray(gradient).astype(np.float64) * (-1 if self.maximize else 1)
        if not self.decoupled:
            g = g + self.decay * self.x
        limit = spike_limit(g**2, self.averages.get("r", 0.0), self.averages.get("c", 0.0))
        surge = surge_limit(g**2, self.averages.get("c", 0.0))
        r, c = (np.minimum(means, surge) for means in limited_means(g**2, limit))
        limit = min(limit, surge)
        r, c = self.averaged("r", r, self.beta2), self.averaged("c", c, self.beta2)
        g = np.clip(g, -np.sqrt(limit), np.sqrt(limit))
        m = self.averaged("m", g, self.beta)
        n = self.beta * m + (1 - self.beta) * g
        a = 1 / (np.sqrt(r) + self.eps)
        b = 1 / np.sqrt(c / c.mean() + 0.01)
        if self.gain is None:
            d = np.sqrt(b) * minimax(np.sqrt(a * b) * n)
            v = self.averaged("v", np.mean(d**2, axis=1, keepdims=True), self.beta2)
            update = d / (np.sqrt(v) + self.eps) if g.any() else 0
        else:
            update = self.gain * a * b * n
        shrink = 1 - self.lr * self.decay if self.decoupled else 1
        self.x = shrink * self.x - self.lr * update
        return self.x
