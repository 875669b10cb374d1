"""Formats what the plugin prints: tables, progress, metrics and completions."""
