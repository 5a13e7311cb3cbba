"""Other tools' formats, and the report."""
