"""An export in a process of its own, which a test may limit or kill."""

import subprocess
import sys


def export_in_process(album, form, out, preparation):
    script = f"""
import os, pathlib, resource, signal, sys, capflow
from capflow.exports.formats import export
{preparation}
export(capflow.open(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3]))
"""
    return subprocess.run([sys.executable, "-B", "-c", script, album.folder, form, out], capture_output=True, text=True)
