"""How often a gradient is silently wrong, on seeded problems whose true gradients come from SciPy."""
