"""One module for each verb. Each imports what is slow to import only when it runs."""
