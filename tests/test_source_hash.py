import pytest

from vitladder.runs import source_hash

SOURCE = '''
"""A docstring."""
import math

class Layer(Base, metaclass=Meta):
    scale: float = 0.5  # a comment

    def forward(self, x: int, *rest, name="é\\U0001fae8") -> None:
        """Another."""
        match x:
            case [first, *_] | {"key": first}:
                print(f"{x!r:>{self.scale}} {x=} {x:.3f}{'a' 'b'}" "c", u"d", b"e", 1j, None, ...)
        return [lambda: y for y in x[1:, ::2] if not (z := y)]
'''


def hash_text(text):
    return source_hash.hash_content(text.encode())


def test_the_hash_is_the_same_on_every_python_version():
    assert hash_text(SOURCE) == "0f4a281fc352"


@pytest.mark.parametrize(
    "old, new, is_edit",
    [
        ("a comment", "another comment", False),
        ('"""Another."""', "", False),
        ("A docstring", "Changed", False),
        ("\n", "\r\n\r\n", False),
        ("0.5", "(\n0.50)", False),
        ("0.5", "0.6", True),
        ("0.5", "'0.5'", True),
        ("import math", "import other as math", True),
        ("x[1:, ::2]", "x[:1, ::2]", True),
        ("1j, None", "1j, 'None'", True),
        ("1j, None", "None, 1j", True),
        (".3f", ".4f", True),
    ],
)
def test_only_comments_docstrings_and_layout_do_not_count(old, new, is_edit):
    assert old in SOURCE
    assert (hash_text(SOURCE.replace(old, new)) != hash_text(SOURCE)) == is_edit


def test_imports_are_followed_through_packages_relative_imports_and_names(tmp_path):
    sources = {
        "train.py": "import helpers.first\nimport numpy\ndef f():\n    import_module('by_name')",
        "helpers/__init__.py": "from .second import value",
        "helpers/first.py": "from . import third",
        "helpers/second.py": "from .inner.fourth import *",
        "helpers/third.py": "",
        "helpers/inner/fourth.py": "from ..fifth import value",
        "helpers/fifth.py": "",
        "by_name.py": "",
    }
    for name, text in (sources | {"unused.py": "", "helpers/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    hashes = source_hash.hash_sources([tmp_path / "train.py"], tmp_path, tmp_path / "vitladder")
    assert hashes.keys() == sources.keys()
