"""From a data set's rows to the prompts of a step."""
