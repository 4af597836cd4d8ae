"""Real mistakes in real training code, each with a fixed twin, and healthy jobs."""
