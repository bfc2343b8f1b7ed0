"""Changes what the saving process does, which a test's own patches do not reach."""

from moe_autotune.store import writer


def in_saver(monkeypatch, code):
    """Run the code in every saving process that starts from now on, before its first save."""
    program = writer._PROGRAM.replace("saver.main(", f"{code}\nsaver.main(")
    assert program != writer._PROGRAM
    monkeypatch.setattr(writer, "_PROGRAM", program)
