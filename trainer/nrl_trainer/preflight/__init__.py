"""The parts of `checks`, and a worker's checks of itself. No module here imports a library until it has to."""
