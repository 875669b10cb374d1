"""The Python client, whose public names are those of the package `nrl`. It calls the same code as the verbs."""
