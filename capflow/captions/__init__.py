"""Caption files of every form, read into one columnar table."""
