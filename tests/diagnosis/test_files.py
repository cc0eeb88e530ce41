import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from isotropy_icl import InputError
from isotropy_icl.diagnosis import read_embeddings

CLEAN = "label,a,b\nNA,0.5,-1\n007,1.25,2e-3\n"
EXPECTED = [[0.5, -1], [1.25, 0.002]], ["NA", "007"]

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "mine.csv"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tuple(part.tolist() for part in read_embeddings(path, **options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("-1", "−1").encode("utf-16"),
        "Run 3, final\n\n" + CLEAN.replace("\n", ",\r\n") + ",,\n",
        'label,a,b\nNA,"0,5",-1\n007,"1,25","2E-3"\n',
        ",0,1,Target\n17,0.5,-1,NA\n4,1.25,2e-3,007\n",
        'label,embedding\nNA,"[0.5, -1]"\n007,"[ 1.25\n 2e-3 ]"\n',
        "| label | a | b |\n|---|--:|--:|\n| NA | 0.5 | -1 |\n| 007 | 1.25 | 2e-3 |\n",
    ],
)
def test_every_way_of_saving_gives_the_same_numbers(read, content):
    assert read(content) == EXPECTED


def test_columns_that_are_no_dimension_are_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"not used: \['image_id', 'file'\]"):
        table = "Image_ID,file,kind,a,b\n9,1.png,NA,0.5,-1\n3,2.png,007,1.25,2e-3\n"
        assert read(table, label="Kind") == EXPECTED
    with pytest.warns(UserWarning, match="only numbers the rows"):
        x, _ = read("n,label,a\n" + "".join(f"{n},x,{n * n}\n" for n in range(1, 10)))
    assert x == [[n * n] for n in range(1, 10)]


def test_labels_that_may_be_one_class_get_a_warning(read):
    with pytest.warns(UserWarning, match="'NA' and 'na' are taken as two classes"):
        assert read(CLEAN + "na,1,2\n")[1] == ["NA", "007", "na"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "x,1,nan\n", "line 4: column 'b' holds 'nan'"),
        (CLEAN + "x,,1\n", "line 4: column 'a' holds ''"),
        (CLEAN + "x,1;2,1\n", "line 4: column 'a' holds '1;2'"),
        (CLEAN.replace("0.5", "#N/A"), "line 2: column 'a' holds '#N/A'"),
        (CLEAN + "x,1\n", "line 4: the row has 2 cells, not 3"),
        (CLEAN + "x,1,2,3\n", "line 4: the row has more cells"),
        (CLEAN + ",1,2\n", "line 4: .* has no label"),
        (CLEAN + 'x,"1,234",2\n', "line 4: a comma in a number"),
        ("label;a\nx;1,234\ny;12\n", "line 2: a comma in a number"),
        ("label;v\nx;[1 2]\ny;[1 2 3]\n", "line 3: the row has 3 numbers, not 2"),
        ("label;v\nx;[1 ... 2]\n", "line 2: column 'v' holds '...'"),
        ("text,label\nhen,animal\n", "no columns of numbers.*--model"),
        ("0.5,1,cat\n", "header row with a column 'label'"),
        ("label,a\n", "no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(read, content, message):
    with pytest.raises(InputError, match=f"mine.csv.*{message}"):
        read(content)


@given(arrays(float, (3, 2), elements=st.floats(-1e20, 1e20)), st.sampled_from([",.", ";,", "\t,"]))
def test_what_pandas_wrote_is_read_back(read, x, marks):
    x[0, 0] = 0.5  # settles that a comma marks decimals
    table = pd.DataFrame(x).assign(label=["a", "b", "a"]).to_csv(sep=marks[0], decimal=marks[1])
    assert read(table) == (x.tolist(), ["a", "b", "a"])


def test_archives(tmp_path):
    path, x, y = tmp_path / "mine.npz", np.eye(2), np.array(["a", "b"])
    for named in [{"X": x, "y": y, "ids": [5, 6]}, {"arr_1": x, "arr_0": y}]:
        np.savez(path, **named)
        assert [part.tolist() for part in read_embeddings(path)] == [x.tolist(), ["a", "b"]]
    np.savez(path, v=x, fine=y, coarse=[0, 0])
    assert list(read_embeddings(path, "fine")[1]) == ["a", "b"]
    with pytest.raises(InputError, match="Cannot tell which array"):
        read_embeddings(path)
    np.savez(path, x=x, y=y.astype(object))
    with pytest.raises(InputError, match="dtype=str"):
        read_embeddings(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"as an \.npz file"):
        read_embeddings(path)


def test_an_index_that_pandas_saved_twice_is_no_dimension(read):
    with pytest.warns(UserWarning, match="level_0"):
        found = read("Unnamed: 0.1,level_0,label,a,b\n70,3,NA,0.5,-1\n12,9,007,1.25,2e-3\n")
    assert found == EXPECTED


def test_a_coordinate_called_y_is_not_the_label(read):
    assert read("x,y,class\n0.5,-1,NA\n1.25,2e-3,007\n") == EXPECTED
    with pytest.warns(UserWarning, match="column y .* is taken for the label"):
        read("x,y,digit\n1,2,3\n4,5,6\n")


def test_long_rows_of_zeros_as_pandas_wraps_them(read):
    table = pd.DataFrame({"label": ["a", "b"], "embedding": list(np.zeros((2, 90)))})
    assert read(table.to_csv(index=False)) == ([[0] * 90] * 2, ["a", "b"])
