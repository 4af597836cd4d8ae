"""The same tiny job on each real host. `on(place)` is called in each part of it, for tests to plant in."""
