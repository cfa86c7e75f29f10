"""Which variables a cell with `max_restarts` needs saved."""

import pytest

from nbdist.engine.used_names import find_cell_inputs


@pytest.mark.parametrize(
    ("source", "expected_names"),
    [
        ("y = x", "x"),
        ("x = 1\ny = x", ""),
        ("x += 1", "x"),
        ("del x", "x"),
        ("if a:\n  x = 1\ny = x", "a x"),
        ("if a:\n  x = 1\nelse:\n  x = 2\ny = x", "a"),
        ("for i in a:\n  x = i\ny = x", "a x"),
        ("while a:\n  y = x\n  x = 1", "a x"),
        ("with a as file:\n  file.write()", "a"),
        ("try:\n  x = a()\nexcept E:\n  y = x", "a E x"),
        ("def f(x):\n  return x + a\nf(1)", "a"),
        ("a = 1\nclass C(B):\n  def f(self):\n    return a + b", "B b __name__"),
        ("def f():\n  g(a)\ndef g(x=1):\n  return b, c\na = c = 1\nf()", "b"),
        ("def f():\n  return a\nf()\na = 1", "a"),
        ("@d\ndef f():\n  return a", "d a"),
        ("y = [x for x in a]", "a"),
        ("import a\nawait a.f(x)", "x"),
        ("get_ipython().run_line_magic('time', 'f(x)')", "get_ipython time f x"),
        ("y = 'x'", ""),
    ],
)
def test_cell_inputs_are_read_before_assignment(source, expected_names):
    assert find_cell_inputs(source) == set(expected_names.split())
