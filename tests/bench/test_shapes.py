import csv

import pytest
from support import ROOT

from fusedrnn.bench.shapes.deepbench import SETS
from fusedrnn.bench.shapes.kinds import AllReduceShape, ConvShape, GemmShape, RnnShape, ShapeError, SparseShape
from fusedrnn.bench.shapes.reading import LONGEST_LABEL, from_file, from_text
from fusedrnn.bench.shapes.table import LARGEST_FILE, MOST_COLUMNS, MOST_ROWS, MOST_TITLE_LINES

DEEPBENCH = ROOT.parent / "shared" / "data" / "deepbench"
FILES = {GemmShape: "gemm", ConvShape: "conv", RnnShape: "rnn", SparseShape: "sparse", AllReduceShape: "all_reduce"}
CLEAN = "label,m,n,k,a_t\nfirst,1760,16,2048,1\nsécond,35,24000,512,0\n"


@pytest.fixture
def read(tmp_path):
    def read(content, kind=GemmShape, **defaults):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return from_file(kind, path, defaults)

    return read


def test_deepbenchs_counts():
    assert {kind: {name: len(shapes) for name, shapes in sets.items()} for kind, sets in SETS.items()} == {
        GemmShape: {"training": 160, "server": 75, "device": 13},
        ConvShape: {"training": 94, "server": 107, "device": 16},
        RnnShape: {"training": 53, "server": 69, "device": 3},
        SparseShape: {"server": 24, "device": 8},
        AllReduceShape: {"training": 7},
    }


@pytest.mark.parametrize("kind", FILES)
def test_deepbenchs_rows(kind):
    if not DEEPBENCH.is_dir():
        pytest.skip("DeepBench's tables are not beside this checkout")
    path = DEEPBENCH / f"{FILES[kind]}.csv"
    ours = [(name, shape) for name, shapes in SETS[kind].items() for shape in shapes]
    for row, (name, shape) in zip(csv.DictReader(path.read_text().splitlines()), ours, strict=True):
        theirs = {
            field: text.replace("vanilla", "rnn_relu") if field == "cell" else float(text)
            for field, text in row.items()
            if field in kind._fields
        }
        assert (name, type(shape), shape) == (row["set"].removeprefix("inference_"), kind, kind(**theirs))
    assert [shape for _, shape in from_file(kind, path)] == [shape for _, shape in ours]


def test_a_convolutions_output():
    shape = ConvShape(700, 161, 1, 4, 32, filter_w=20, filter_h=5, pad_w=0, pad_h=2, stride_w=3, stride_h=2)
    assert (shape.out_w, shape.out_h) == (227, 81)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("1760,16,2048", GemmShape(1760, 16, 2048)),
        ("k=3, M=1, n = 2", GemmShape(1, 2, 3)),
        ("1,2,3,b_t=TRUE", GemmShape(1, 2, 3, False, True)),
        ("5e5,2147483647,3.0,1", GemmShape(500_000, 2**31 - 1, 3, True)),
        ("3,4,1,1,1,5,4,pad_w=1,stride-h=2", ConvShape(3, 4, 1, 1, 1, 5, 4, pad_w=1, stride_h=2)),
        ("8,1,2,Vanilla,0,4096,2", RnnShape(8, 1, 2, "rnn_relu", 0, 4096, 2)),
        ("1,2,3,0", SparseShape(1, 2, 3, 0.0)),
        ("1,2,3,95%,a_t=0", SparseShape(1, 2, 3, 0.95)),
        ("16_777_217", AllReduceShape(16_777_217)),
    ],
)
def test_a_flag(text, shape):
    assert repr(from_text(type(shape), text)) == repr(shape)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (GemmShape, "", "m: expected a whole number"),
        (GemmShape, "1,2", "no value for k"),
        (GemmShape, "1,2,3,0,0,0", "too many values: the fields are m,n,k,a_t,b_t"),
        (GemmShape, "1,2,3,m=4", "m is given twice"),
        (GemmShape, "m=1,2,3", "'2' needs a name"),
        (GemmShape, "1,2,q=3", "no field 'q'"),
        (GemmShape, "1,2,3,2", "a_t: expected 0, 1"),
        *[(GemmShape, f"1,{n},3", "n: expected a whole") for n in (0, -1, 2**31, 1.5, "nan", "inf", "1e999", "4k")],
        (GemmShape, "1,2," + "9" * 5000, "longer than"),
        (ConvShape, "3,9,1,1,1,6,1,1", "filter_w is 6, more than the 5"),
        (ConvShape, "9,3,1,1,1,1,4,1", "filter_h is 4, more than the 3"),
        (ConvShape, "3,3,1,1,1,1,1,-1", "pad_w: expected a whole number from 0"),
        (ConvShape, "3,3,1,1,1,1,1,stride_h=0", "stride_h: expected a whole number from 1"),
        (RnnShape, "1,2,3,elman", "cell: expected gru, lstm"),
        (RnnShape, "1,2,3,layers=4097", "from 1 to 4096"),
        (RnnShape, "1,2,3,directions=3", "from 1 to 2,"),
        *[(SparseShape, f"1,2,3,{share}", "expected a share") for share in (1, -0.1, 90, "nan", "0." + "9" * 20)],
        (SparseShape, "1,2,3,b_t=1", "b_t must be 0"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:30],
)
def test_a_bad_flag(kind, text, message):
    with pytest.raises(ShapeError, match=message):
        from_text(kind, text)


def test_defaults_fill_only_what_is_left_out(read):
    defaults = {"cell": "lstm", "layers": 3, "directions": None}
    assert from_text(RnnShape, "1,2,3,gru", defaults) == RnnShape(1, 2, 3, "gru", layers=3)
    assert read("hidden,batch,timesteps,cell\n1,2,3,gru\n\n4,5,6,\n", RnnShape, **defaults) == [
        ("line 2", RnnShape(1, 2, 3, "gru", layers=3)),
        ("line 4", RnnShape(4, 5, 6, "lstm", layers=3)),
    ]
    with pytest.raises(ShapeError, match="layers: expected"):
        from_text(RnnShape, "1,2,3", {"layers": 0})


SAVED = {
    "clean": CLEAN,
    **{name: ("\ufeff" + CLEAN).encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")},
    "no mark": CLEAN.encode("utf-16-le"),
    "title in a code page": "Café\n".encode("cp1252") + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "titles": 'Our 19" rack; m, by n\n\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "comments": CLEAN + "# that is all, for now\n",
    "joined": CLEAN.replace("\ns", "\n\ufefflabel,m,n,k,a_t\ns"),
    "reordered": "A T,set,K,Name,N,M\nTRUE,x,2048,first,16,1760\nFALSE,,512,sécond,24000,35",
    "numbers": "label;m;n;k;a_t\nfirst;1.760,00;16,0;2.048E+03;1.0\nsécond;35.0;24\xa0000;+512;no\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_it_may_be_saved(read, way):
    assert read(SAVED[way]) == [("first", GemmShape(1760, 16, 2048, True)), ("sécond", GemmShape(35, 24000, 512))]


@pytest.mark.parametrize("label", ["ÉÀ", "µs", "±½", "層1", "x²", "“q”"])
def test_a_tiny_file_in_utf8_keeps_its_label(read, label):
    assert read(f"label|floats\n{label}|5\n", AllReduceShape) == [(label, AllReduceShape(5))]


def test_decimal_commas(read):
    for content in ("m;n;k;sparsity\n1;2;3;0,950\n", 'm,n,k,sparsity\n1,2,3,"0,95"\n'):
        assert read(content, SparseShape) == [("line 2", SparseShape(1, 2, 3, 0.95))]


def test_labels_stay_text_and_tell_equal_shapes_apart(read):
    rows = read('name,floats\n=1+<b>,5\n#2,5\n"two\nlines",5\n#2,5\n,5\n', AllReduceShape)
    assert [label for label, _ in rows] == ["=1+<b>", "#2", "two lines", "#2 (line 6)", "line 7"]


BAD_FILES = [
    (GemmShape, "", "there is no header"),
    (GemmShape, "1,2,3\n", "must name m, n, k"),
    (GemmShape, "title\nm,n,kk\n1,2,3\n", "line 2 has no column k"),
    (GemmShape, "m,n,k\n\n", "no shapes below the header in line 1"),
    (GemmShape, "m,n,k,M\n1,2,3,4\n", "columns 1 and 4 are both m"),
    (GemmShape, "title\nm,n,k\n1,2,3\n\n1,x,3\n", r"shapes\.csv: line 5, column n: .* got 'x'"),
    (GemmShape, "m,n,k\n1,,3\n", "line 2: there is no value for n"),
    (GemmShape, "m;n;k\n1;24.000;3\n", "line 2, column n: '24.000' may mean 24000 or 24:"),
    (GemmShape, 'm,n,k\n"1,760",2,3\n', "may mean 1760 or 1.76:"),
    (GemmShape, 'm,n,k,label\n1,2,3,"open\n4,5,6,b\n', "line 2 is not valid CSV"),
    (GemmShape, "m,n,k,label\n1,2,3,a\x1b[2J\n", "column label: .* control character"),
    (GemmShape, CLEAN.encode("cp1252"), "line 3, column label: .* is not UTF-8"),
    (GemmShape, bytes(range(256)), "not plain text"),
    (GemmShape, b"PK\x03\x04\0\0", "save the sheet as CSV"),
    (AllReduceShape, "floats\n1.68E+07\n", "may have been rounded"),
    (AllReduceShape, "name,floats\na,1\nb,2\nTotal:,3\n", "line 4 looks like a sum"),
    (SparseShape, "m,n,k,sparsity,\n1,2,3,0,9\n", "line 2, column 5: '9' has no header"),
    (SparseShape, "m,n,k,a_t\n1,2,3,1\n", "line 2: a_t must be 0"),
    (AllReduceShape, "floats\n" + " " * LARGEST_FILE, "larger than"),
    (AllReduceShape, "floats\n" + "1\n" * (MOST_ROWS + 1), "more than 10000 rows"),
    (AllReduceShape, "floats" + ",x" * MOST_COLUMNS, "more than 256 columns"),
    (AllReduceShape, "\n" * (MOST_TITLE_LINES + 1) + "floats\n1\n", "no header in the first 101 lines"),
    (AllReduceShape, "floats,label\n1," + "x" * (LONGEST_LABEL + 1), "longer than 200"),
]


@pytest.mark.parametrize(("kind", "content", "message"), BAD_FILES, ids=[message for *_, message in BAD_FILES])
def test_a_bad_file(read, kind, content, message):
    with pytest.raises(ShapeError, match=message):
        read(content, kind)


def test_a_file_at_the_limits(read):
    content = "title\n" * MOST_TITLE_LINES + "floats,label\n" + "1\n" * (MOST_ROWS - 1) + "1," + "x" * LONGEST_LABEL
    assert len(read(content, AllReduceShape)) == MOST_ROWS


@pytest.mark.parametrize(
    ("kind", "column", "field"),
    [
        (GemmShape, "TransA", "a_t"),
        (GemmShape, "lable", "label"),
        (ConvShape, "stride", "stride_w"),
        (ConvShape, "padding", "pad_w"),
        (RnnShape, "type", "cell"),
        (RnnShape, "layres", "layers"),
        (RnnShape, "input_size", "input"),
        (RnnShape, "bidirectional", "directions"),
        (SparseShape, "sparcity", "sparsity"),
    ],
)
def test_a_misspelt_column_is_refused_while_its_field_is_absent(read, kind, column, field):
    def file_with(fields):
        return f"{','.join(fields)},{column}\n{'1,' * (len(kind._fields) - len(kind._field_defaults))}"

    with pytest.raises(ShapeError, match=f"line 1: the column '{column}' .* looks like {field}"):
        read(file_with(name for name in kind._fields if name not in kind._field_defaults), kind)
    assert len(read(file_with([*kind._fields, "label"]), kind)) == 1


@pytest.mark.parametrize("column", ["Dilation_h", "groups"])
def test_what_the_suite_lacks_is_not_ignored(tmp_path, column):
    (tmp_path / "conv.csv").write_text(f"w,h,c,n,k,filter_w,filter_h,{column}\n9,9,4,1,4,3,3,2\n")
    with pytest.raises(ShapeError, match="no dilation or groups"):
        from_file(ConvShape, tmp_path / "conv.csv")
