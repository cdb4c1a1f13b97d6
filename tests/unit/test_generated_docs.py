from tools.docs import DOCS, generated


def test_the_generated_docs_are_current():
    stale = [name for name, text in generated().items() if (DOCS / name).read_text() != text]
    assert not stale, "run `make docs`"
