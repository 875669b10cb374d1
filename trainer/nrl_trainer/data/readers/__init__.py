"""From files as people save them to rows. The content decides the format, and never the suffix."""
