"""The Streamlit pages. Text that a user or a model wrote goes through `plain`, a table or a chart, never a label."""
