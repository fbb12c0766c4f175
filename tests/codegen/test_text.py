from codegen.emit.text import WIDTH, docstring


def test_no_line_of_a_docstring_ends_in_a_space():
    """Wherever on the line a URL begins that is too long for any line."""
    for column in range(WIDTH):
        assert " \n" not in docstring(f"{'a' * column} https://{'b' * WIDTH}", 4)
