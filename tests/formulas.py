"""The measures as they are written, in float64."""

import numpy as np


def plain_cka(tokens):
    layers = [layer - layer.mean(0) for layer in tokens.double().numpy()]
    norm = np.linalg.norm
    return np.array([[norm(y.T @ x) ** 2 / (norm(x.T @ x) * norm(y.T @ y)) for y in layers] for x in layers])


def plain_delta(tokens, grid):
    pictures = tokens.double().numpy().reshape(len(tokens), -1, *grid, tokens.shape[-1])
    amplitude = np.log(np.abs(np.fft.fft2(pictures, axes=(2, 3))) + 1e-6)
    return (amplitude[:, :, (grid[0] - 1) // 2, (grid[1] - 1) // 2] - amplitude[:, :, 0, 0]).mean((1, 2))
