"""Which buckets to race, what may be served, and when to stop. No I/O, clock or device."""
