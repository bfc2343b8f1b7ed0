"""Each engine's real MoE layer on random weights, with no model and no server."""
