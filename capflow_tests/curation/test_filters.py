import pytest

from capflow.config.settings import parse_settings
from capflow.errors import DataError
from capflow.pipeline.trial import run_trial
from capflow_tests.curation.selecting import select, write_csv


def test_each_expression_is_counted_with_its_missing_values(folder):
    selected = select(folder, where=["words >= 3 -- short ones", "score > 1", "id is not null"])
    assert selected.captions == {"a.png": ["A red kite"], "c.png": ["Two boats at a café"]}
    assert selected.reasons == [
        "where words >= 3 -- short ones: 2 captions",
        "where score > 1: 2 images and 2 captions (1 for a missing value)",
        "where id is not null: nothing",
    ]
    assert ("b.png", "A dog, asleep", "where score > 1") in selected.left_out
    assert [selected.table.tokens[n] for n in range(2)] == [["a", "red", "kite"], ["two", "boats", "at", "a", "café"]]


def test_a_warning_of_rejected_captions_goes_once_its_advice_is_followed(tmp_path):
    for part in "12":
        rows = [[f"{part}.png", f"A cat, number {n}", n == 1, n == 2] for n in range(3)]
        write_csv(tmp_path / f"part{part}.csv", [["image", "caption", "Rejected", "is_spam"], *rows])

    def advice(where):
        settings = parse_settings({"captions": ["part1.csv", "part2.csv"], "where": where})
        findings = run_trial(tmp_path, settings, tmp_path / "trial", lambda *_: None).findings
        return sorted({found.remedy.split("'")[1] for found in findings if found.code == "rejected-captions"})

    assert advice([]) == ["Rejected is not true", "is_spam is not true"]
    assert advice(["Rejected is not true"]) == ["is_spam is not true"]
    assert advice(advice([])) == []


def test_a_field_that_a_shard_lacks_is_missing_there(folder):
    assert list(select(folder, where=["licence is distinct from 'cc'"]).captions) == ["b.png", "c.png", "d.png"]
    assert select(folder, where=["Licence = 'cc'"]).result.reasons[0].missing == 3


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("scor > 1", "the columns are caption, words, file_path, .*score, licence"),
        ("match > 0.1", "needs --embed"),
        ("words >", "not an SQL condition"),
        ("true; select 1", "not an SQL condition"),
        ("true) FROM captions WHERE (true", "not an SQL condition"),
        ("words", "not true or false"),
        ("random() < 0.5", "uses random"),
        ("current_date > date '2020-01-01'", "uses current_date"),
        ("CURRENT_DATE > date '2020-01-01'", "uses CURRENT_DATE"),
        ("words > avg(words)", "bad-where"),
        ("rank() over (order by words) = 1", "beyond its own row"),
        ("caption in (select content from read_text('part1.csv'))", "beyond its own row"),
        ("licence::int > 0", "try_cast"),
        ("words > 99", r"no record is left \(where words > 99: 4 images and 6 captions"),
    ],
)
def test_a_wrong_expression_is_explained(folder, expression, message):
    with pytest.raises(DataError, match=message):
        select(folder, where=[expression])


def test_the_database_reaches_no_file(folder):
    import duckdb

    from capflow.curation.filters import _sandbox

    for query in (f"FROM read_text('{folder}/part1.csv')", "SET enable_external_access = true"):
        with _sandbox() as connection, pytest.raises(duckdb.Error, match=r"disabled|locked|running"):
            connection.execute(query).fetchall()
