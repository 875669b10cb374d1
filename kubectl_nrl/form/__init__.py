"""A run as a form: what `ui` shows and `init` asks. All of it follows from the models, and none of it draws."""
