"""From a data set's files to what the model sees."""
