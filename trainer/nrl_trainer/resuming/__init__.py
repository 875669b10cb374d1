"""Where an attempt begins, and whether it may: all that resuming needs to know without loading a tensor."""
