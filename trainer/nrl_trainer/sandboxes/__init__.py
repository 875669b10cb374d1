"""The trainer's side of `spec.sandbox`: it leases sandboxes, on pods or on bubblewrap, and runs commands in them."""
