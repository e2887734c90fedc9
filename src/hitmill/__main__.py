"""``python -m hitmill``, the same as the ``hitmill`` command."""

from hitmill.cli import main

main(prog_name="hitmill")
