"""The readers behind `load_image` and `open_pages`, one for each kind of file."""
