"""The demo: how late flights from New York arrive, by hour of departure and month."""
