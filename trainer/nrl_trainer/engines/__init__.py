"""What generates. An engine is one replica, and knows nothing of Ray."""
