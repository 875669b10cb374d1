"""What is drawn. Text that a user or a model wrote goes through `plain`, a table or a chart, and never into a label."""
