"""What holds the weights and learns. A backend is one rank, and knows nothing of Ray."""
