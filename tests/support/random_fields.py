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
    """A chain of operators on (rows, n) values, each of which may also read an earlier one.

    The operators are those `including` names, or else a random few.
    """

    def __init__(self, seed, rows, widths, tensor, kinks, including=()):
        self.random, self.rows, self.widths, self.kinks = random.Random(seed), rows, widths, kinks
        self.generator, self.tensor, self.parameters = torch.Generator().manual_seed(seed), tensor, []
        self.sizes, self.steps = list(widths), []
        makers = [getattr(self, name) for name in MAKERS if kinks or name not in JUMPING]
        for maker in [getattr(self, x) for x in including] or self.random.sample(makers, 7):
            source = (
                0
                if including
                else self.random.choice([-1, -1, self.random.randrange(len(self.sizes))]) % len(self.sizes)
            )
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

    def data(self, *shape):
        return self.tensor(torch.randn(shape, generator=self.generator)).detach()

    def make_layer_norm(self, n):
        weight, bias = self.parameter(n + 2), self.parameter(n + 2)
        return lambda x, t, values: functional.layer_norm(
            functional.pad(x, (1, 1), value=2), [n + 2], weight, bias
        ), n + 2

    def make_group_norm(self, n):
        spread, weight, bias = self.parameter(12, n), self.parameter(4), self.parameter(4)
        return lambda x, t, values: functional.group_norm(
            (x @ spread.T).cos().view(-1, 4, 3), 2, weight, bias, 0.1
        ).flatten(1), 12

    def make_softmax(self, n):
        function = self.random.choice([torch.softmax, torch.log_softmax])
        return lambda x, t, values: function(x, 1) + x.logsumexp(1, keepdim=True), n

    def make_moments(self, n):
        return lambda x, t, values: (lambda z: torch.stack([z.var(1), z.std(1, correction=0)], 1))(
            functional.pad(x, (0, 1), value=3)
        ), 2

    def make_products(self, n):
        def step(x, t, values):
            factors = x[:, :5].atan()  # large ones would make the field chaotic
            # Halved, or it would tie with the last cumulative product, and rounding would decide a later argmin.
            return torch.cat([factors.cumprod(1), factors.prod(1, keepdim=True) / 2], 1)

        return step, min(n, 5) + 1

    def make_cumulative_sum(self, n):
        return lambda x, t, values: x.cumsum(-1).sin(), n

    def make_cross_product(self, n):
        axis, spread = self.parameter(1, 3), self.parameter(3, n, scale=n**-0.5)
        return lambda x, t, values: (lambda z: torch.linalg.cross(z, axis + z.cos()))(x @ spread.T), 3

    def make_convolutions(self, n):
        spread, modes = self.parameter(10, n, scale=n**-0.5), ["constant", "circular", "reflect", "replicate"]
        filters = [(mode, self.parameter(2, 2, 3, scale=0.4), self.parameter(2)) for mode in modes]
        last = self.parameter(4, 1, 2)

        def step(x, t, values):
            x = (x @ spread.T).view(-1, 2, 5)
            for mode, weight, bias in filters:
                x = functional.conv1d(functional.pad(x, (1, 1), mode), weight, bias).tanh()
            return functional.conv1d(x, last, stride=2, padding=1, dilation=2, groups=2).flatten(1)

        return step, 12

    def make_linear_system(self, n):
        spread, matrix = (
            self.parameter(12, n, scale=n**-0.5),
            self.data(3, 3) / 9 + 4 * self.data(3).new_ones(3).diag().flip(0),
        )

        def step(x, t, values):
            z = (x @ spread.T).tanh()
            a, b = matrix + z[:, :9].view(-1, 3, 3), z[:, 9:]
            return (
                torch.linalg.solve(a, b)
                + torch.linalg.inv(a).diagonal(dim1=1, dim2=2)
                + torch.linalg.solve(matrix, b.T).T
            )

        return step, 3

    def make_gradient_by_torch_func(self, n):
        weight = self.parameter(2, n, scale=n**-0.5)
        return lambda x, t, values: torch.vmap(torch.func.grad(lambda z: (weight @ z).sin().square().sum()))(x), n

    def make_tangent_by_torch_func(self, n):
        weight = self.parameter(2, n, scale=n**-0.5)
        return lambda x, t, values: torch.func.jvp(lambda z: (z @ weight.T + 1).tanh(), (x,), (x.cos(),))[1], 2

    def make_extrema(self, n):
        def step(x, t, values):
            return torch.stack(
                [x.amax(1), x.amin(-1), x.max(1).values, x.norm(1, dim=1), x.argmin(1).to(x.dtype) / n], 1
            )

        return step, 5

    def make_table_in_time(self, n):
        knots, table = self.data(9).abs().cumsum(0) / 4 - 0.77, self.parameter(10, self.rows, n)

        def step(x, t, values):
            k = torch.searchsorted(knots, t.detach().contiguous(), right=True)
            return x * (table[k] if k.ndim == 0 else table[k, torch.arange(self.rows, device=k.device)])

        return step, n

    def make_table_in_the_state(self, n):
        edges, levels, rows = self.data(6).sort().values, self.data(7), self.parameter(7, 2)

        def step(x, t, values):
            k = torch.bucketize(x.detach().contiguous(), edges)
            return x * levels[k] + rows.index_select(0, k[:, 0]).prod(1, keepdim=True)

        return step, n

    def make_gather(self, n):
        table = self.data(self.rows, 4)

        def step(x, t, values):
            k = (3 * x[:, :1].detach() + 0.123).floor().long()
            return x.gather(1, k % n) * table.gather(1, (k // 2).clamp(0, 3))

        return step, 1


MAKERS = [name for name in dir(RandomField) if name.startswith("make_")]
JUMPING = ["make_extrema", "make_table_in_time", "make_table_in_the_state", "make_gather"]
