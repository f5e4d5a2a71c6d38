"""How often `compare` is wrong about real programs, beside a neighbour that comes and goes."""
