"""The programs that capflow is compared with."""
