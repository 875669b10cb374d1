"""What runs in a run's pods whatever their image is. It needs only Python 3.10's library and, in places, Ray."""
