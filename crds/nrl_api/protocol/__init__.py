"""What passes between the operator, the reporter and the trainer. It crosses images, so its JSON keys are fixed."""
