"""The index of the public API, which keeps what was released from disappearing."""

import sys

import pytest

import api_index
from api_cpp import declared_in
from api_entries import Entry, broken

pytestmark = pytest.mark.devices("cpu")


@pytest.mark.parametrize("absent", [(), ("jax", "onnxruntime")])
def test_nothing_released_is_lost_and_nothing_is_added_unawares(
    absent: tuple[str, ...], monkeypatch: pytest.MonkeyPatch
) -> None:
    for name in absent:
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(sys.modules, f"treadle.{name.removesuffix('runtime')}", raising=False)
    sections = api_index.current_sections()
    assert api_index.lost(sections) == []
    for path, text in api_index.files_of(sections).items():
        assert path.read_text().splitlines() == text.splitlines(), (
            "run `make api`, and read its diff"
        )


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("(q, k, scale=None, *, causal=False, window=(1, 2))", True),
        ("(q, k=0, scale=None, bias=None, *, window=(1, 2), sinks=None, causal=False)", True),
        ("(q, k, scale=None, causal=False, *, window=(1, 2), **rest)", True),
        ("(k, q, scale=None, *, causal=False, window=(1, 2))", False),
        ("(q, keys, scale=None, *, causal=False, window=(1, 2))", False),
        ("(q, k, *, scale=None, causal=False, window=(1, 2))", False),
        ("(q, k, scale=None, *, causal=True, window=(1, 2))", False),
        ("(q, k, scale=None, *, window=(1, 2))", False),
        ("(q, k, scale=None, *, causal=False, window=(1, 2), mask)", False),
        ("attribute", False),
    ],
)
def test_a_python_function_may_only_gain(new: str, is_kept: bool) -> None:
    old = Entry("f", "(q, k, scale=None, *, causal=False, window=(1, 2))")
    assert broken([old], [Entry("f", new)]) == ([] if is_kept else [old])


HEADER = """
namespace a {
enum class Mode { kSum, kMax };
struct Options { int x = 1, y = {}; };
namespace detail { class Base { public: int size() const { return {}; } }; }
class Graph : public detail::Base {
 public:
  /// A comment; with {braces}.
  int add(const Options& options, Mode /*mode*/ = {});
 private:
  int hidden_;
};
}
"""


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("kMax", "kMax, kMin", []),
        ("y = {};", "y = {}; int z = 0;", []),
        ("const Options& options, Mode /*mode*/ = {}", "Options options, Mode m = {}, int = 0", []),
        ("hidden_", "other_", []),
        ("kSum,", "kSum, kMin,", ["Mode::kMax"]),
        ("x = 1,", "x = 1, w,", ["Options::y"]),
        ("x = 1", "x = 2", ["Options::x"]),
        ("/*mode*/ = {}", "", ["Graph::add"]),
        ("int add", "void add", ["Graph::add"]),
        (" : public detail::Base", "", ["Graph::size"]),
    ],
)
def test_a_header_may_only_gain(old: str, new: str, lost: list[str]) -> None:
    assert HEADER.count(old) == 1
    found = broken(declared_in(HEADER), declared_in(HEADER.replace(old, new)))
    assert [entry.name for entry in found] == [f"a::{name}" for name in lost]
