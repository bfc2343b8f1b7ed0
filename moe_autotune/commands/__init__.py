"""The work behind each command. A module returns data, and `cli` prints it."""
