"""Ctrl-C during a query is Ctrl-C, and no fault."""

import signal

import pytest

from capflow.execution.database import open_database


def test_a_signal_during_a_query_is_a_keyboard_interrupt():
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), open_database() as database:
            database.table("SELECT 1")
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
            # DuckDB sees the signal at once or, if another of its threads has the work, when the query ends.
            while True:
                database.table("SELECT sum(hash(range)) FROM range(100000000)")
    finally:
        signal.signal(signal.SIGVTALRM, before)
