"""Pure builders of the objects that a run becomes. The plugin uses them too."""
