"""Random vector fields, built from the operators that the fused engine supports."""

import random

import torch
from torch.nn import functional

SMOOTH = [
    *(torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.erf, torch.atan, torch.neg),
    *(functional.silu, functional.softplus, functional.gelu, functional.mish, functional.elu),
    *(lambda x: (-x * x).exp(), lambda x: (1 + x**2).log(), lambda x: (2 + x.sin()) ** -1.5, lambda x: 1 - x),
]
KINKED = [
    *(torch.relu, torch.abs, functional.leaky_relu, functional.softsign, functional.hardtanh),
    *(lambda x: x.clamp(-0.4, 0.7), lambda x: torch.where(x > 0.1, x, 0.1 + (x - 0.1) / 3)),
]
BINARY = [torch.add, torch.sub, lambda a, b: a * b.tanh(), lambda a, b: a / (1 + b * b)]


class RandomField:
    """A chain of operators on (rows, n) values, each of which may also read an earlier one."""

    def __init__(self, seed, rows, widths, tensor, kinks):
        self.random, self.rows, self.widths, self.kinks = random.Random(seed), rows, widths, kinks
        self.generator, self.tensor, self.parameters = torch.Generator().manual_seed(seed), tensor, []
        self.sizes, self.steps = list(widths), []
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        for maker in self.random.sample(makers, 7):
            source = self.random.choice([-1, -1, self.random.randrange(len(self.sizes))]) % len(self.sizes)
            step, size = maker(self.sizes[source])
            self.steps.append((source, step))
            self.sizes.append(size)
        self.readout = self.parameter(sum(widths), sum(self.sizes), scale=sum(self.sizes) ** -0.5)

    def __call__(self, t, y):
        values = list(y)
        for source, step in self.steps:
            values.append(step(values[source], t, values))
        return functional.linear(torch.cat(values, 1).tanh(), self.readout).split(self.widths, dim=1)

    def parameter(self, *shape, scale=1.0):
        self.parameters.append(self.tensor(torch.randn(shape, generator=self.generator) * scale))
        return self.parameters[-1]

    def width(self):
        return self.random.choice([1, 2, 3, 5, self.rows, 9, 37])

    def make_activation(self, n):
        function = self.random.choice(SMOOTH + KINKED * self.kinks)
        return lambda x, t, values: function(x), n

    def make_binary(self, n):
        function = self.random.choice(BINARY + [torch.maximum] * self.kinks)
        other = self.random.choice([i for i, size in enumerate(self.sizes) if size in (n, 1)])
        return lambda x, t, values: function(x, values[other].sin()), n

    def make_layer(self, n):
        m, function = self.width(), self.random.choice(SMOOTH)
        weight, bias = self.parameter(m, n, scale=n**-0.5), self.parameter(m)
        return lambda x, t, values: function(functional.linear(x, weight, bias)), m

    def make_product_from_the_left(self, n):
        weight = self.parameter(m := self.width(), n, scale=n**-0.5)
        return lambda x, t, values: (weight @ x.T).T, m

    def make_computed_weights(self, n):
        weight, log_scale = self.parameter(n, n, scale=n**-0.5), self.parameter()
        return lambda x, t, values: x @ ((weight - weight.T) * log_scale.exp()) + x @ weight, n

    def make_matrix_for_each_row(self, n):
        matrices = self.parameter(self.rows, 2, n, scale=n**-0.5)
        return lambda x, t, values: (matrices @ x.unsqueeze(-1)).squeeze(-1), 2

    def make_parameter(self, n):
        shape = self.random.choice([(), (n,), (1, n), (self.rows, n), (self.rows, 1)])
        parameter, function = self.parameter(*shape), self.random.choice(BINARY)
        return lambda x, t, values: function(x, parameter), n

    def make_transposed_parameter(self, n):
        rates = self.parameter(2, self.rows)
        return lambda x, t, values: x * rates[0, :, None] + rates.T[:, 1:].exp(), n

    def make_time(self, n):
        frequencies = self.parameter(n)
        return lambda x, t, values: x * torch.cos(frequencies * t.reshape(-1, 1)), n

    def make_time_as_a_feature(self, n):
        return lambda x, t, values: torch.cat([t.reshape(-1, 1).expand(len(x), 1), x], -1), n + 1

    def make_slice(self, n):
        window = slice(self.random.randrange(n), None, self.random.choice([1, 2]))
        return lambda x, t, values: x[:, window], len(range(n)[window])

    def make_stack(self, n):
        a, b = self.random.randrange(n), self.random.randrange(-n, 0)
        return lambda x, t, values: torch.stack([x[..., a] * x[:, b], x.unbind(1)[b]]).T, 2

    def make_sum(self, n):
        function = self.random.choice([torch.sum, torch.mean, lambda x, dim: (x + 0.1).norm(dim=dim)])
        return lambda x, t, values: function(x, -1)[:, None], 1

    def make_interactions(self, n):
        k = min(n, 4)
        return lambda x, t, values: (x[:, :k, None] - x[:, None]).sin().sum(2), k

    def make_layer_on_points(self, n):
        weight = self.parameter(2, 1)
        return lambda x, t, values: functional.linear(x[:, :3, None], weight).tanh().flatten(1), 2 * min(n, 3)

    def make_stencil(self, n):
        return lambda x, t, values: x.roll(1, 1) - functional.pad(x, (0, 1))[:, 1:] + x.flip(-1), n

    def make_assignment(self, n):
        def step(x, t, values):
            result = torch.zeros_like(x)
            result[:, 0] = x[:, -1].tanh()
            result[:, 1:] = x[:, :-1]
            return result

        return step, n

    def make_lookup(self, n):
        indices = [self.random.randrange(-n, n) for _ in range(3)]
        return lambda x, t, values: x[:, indices], 3
