"""Other libraries' functions, as translations into our own requests."""
