"""float32, fp8, wide heads and latent decoding, each beside its fastest peer."""
