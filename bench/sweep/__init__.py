"""The sweep: seeded random calls, each beside the fastest peer that takes it."""
