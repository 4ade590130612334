"""What every layer shares: storage, threads, sampling, quantiles, text and the model file's container."""
