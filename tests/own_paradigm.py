"""Paradigms from outside the package."""

from torch.nn.functional import avg_pool2d, dropout

from vlm_hidden_evo.model.paradigms import Hybrid


class Pooled(Hybrid):
    """A pooled image in context, and the full one as keys."""

    def grid(self, path):
        rows, columns = self.shape.grid
        return (rows // 2, columns // 2) if path == "in-context" else (rows, columns)

    def visual_tokens(self, path, layer, pictures):
        tokens = super().visual_tokens(path, layer, pictures)
        if path == "in-context" and tokens is not None:
            return avg_pool2d(tokens.mT.unflatten(2, self.shape.grid), 2).flatten(2).mT
        return tokens


class Noisy(Hybrid):
    """Draws random numbers as it trains."""

    def before_layer(self, layer, hidden, across):
        return dropout(hidden, 0.1, self.training)
