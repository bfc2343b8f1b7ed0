"""What runs while a server serves: the step counter, routing sampler, metrics and saving."""
