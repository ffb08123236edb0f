class SimulationError(RuntimeError):
    """A kernel did something that would hang a GPU, or fault on it."""
