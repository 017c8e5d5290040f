from podtune.console import printable, warn


def test_control_codes_are_spelt_out():
    assert printable("\x1b[2Ja\r\x9b\udcff\n\té🙂") == "\\x1b[2Ja\\r\\x9b\\udcff\n\té🙂"


def test_a_warning_is_neither_interpreted_nor_wrapped(capsys):
    text = "[red]a[/b] :smile: " * 20 + "end"
    warn(text)
    assert capsys.readouterr() == ("", f"Warning: {text}\n")


def test_text_cannot_be_shown_in_another_order():
    assert printable("a\N{RIGHT-TO-LEFT OVERRIDE}b שלום") == "a\\u202eb שלום"
