"""What the commands do with other tools' files: list, convert, compare, import and export."""
