"""The tables that the user's sources stand for: files, globs, folders and data sets on the hub."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.common.files import may_be_hub_name
from ds_latent.data.formats import SUFFIXES, format_of, read_file
from ds_latent.data.splits import choose_split, is_held_out, listing, take
from ds_latent.data.spreadsheets import HasQuestion
from ds_latent.data.tables import Table, from_data_set

Source = str | Path

_METADATA = re.compile(r"meta(data)?|dataset_infos?|manifest|stats|statistics|schema|config", re.I)


def read_tables(
    sources: Source | Sequence[Source], usual_split: str | None, has_question: HasQuestion
) -> list[Table]:
    """In the order given. A row that an earlier source gave is left out."""
    given = [sources] if isinstance(sources, str | Path) else sources
    if not given:
        raise UserError("the list of data sources is empty")
    tables: list[Table] = []
    seen: set[tuple[str, str]] = set()
    for source in (match for pattern in given for match in _matches(str(pattern), usual_split)):
        found, earlier = _tables(source, usual_split, has_question), seen.copy()
        if not any(table.rows for table in found):
            raise UserError(f"{source} holds no problems")
        for table in found:
            path, _, split = table.name.partition(":")
            real, rows = f"{os.path.realpath(path)}:{split}", []
            for row in table.rows:
                seen.add(place := (real, row[0].removeprefix(table.name)))
                if place not in earlier:
                    rows.append(row)
            tables.append(replace(table, rows=rows))
    return [table for table in tables if table.rows]


def _matches(source: str, usual_split: str | None) -> list[str]:
    """What a glob matches, sorted. Any other source stands for itself."""
    pattern, colon, split = source.partition(":")
    if Path(source).exists() or Path(pattern).exists() or not re.search(r"[*?[]", pattern):
        return [source]
    # Path.glob takes no absolute pattern, and would match hidden files.
    if not (found := sorted(glob.glob(pattern, recursive=True))):  # noqa: PTH207
        raise UserError(f"no file matches {pattern}")
    # `folder/**` matches the folders too, which would be read a second time as data sets.
    parents = {parent for match in found for parent in Path(match).parents}
    found = [match for match in found if Path(match) not in parents]
    if usual_split == "train" and not split:
        fixed = len(Path(re.split(r"[*?[]", pattern)[0] + "_").parts) - 1
        names = ["/".join(Path(name).parts[fixed:]) for name in (pattern, *found)]
        if not is_held_out(names[0]):
            _refuse_held_out(pattern, names[1:])
    return [match + colon + split for match in found]


def _refuse_held_out(source: str, names: list[str]) -> None:
    if held_out := list(filter(is_held_out, names)):
        others = [name for name in names if name not in held_out]
        raise UserError(
            f"{source} holds {listing(held_out)}, which by name is not for training"
            f"{f', beside {listing(others)}' if others else ''}. Name the files to train on."
        )


def _tables(source: str, usual_split: str | None, has_question: HasQuestion) -> list[Table]:
    """`source` is NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."""
    name, _, rest = (source, "", "") if Path(source).is_file() else source.partition(":")
    *configs, split = re.split(r":(?![^[]*\])", rest)  # Not at the colon of train[:10].
    config = ":".join(configs)
    path = Path(name)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _saved(name, split, usual_split)
    if path.is_dir():
        return _folder(name, config, split, usual_split, has_question)
    is_file = path.exists() or (format_of(path) in (*SUFFIXES, ".zip") and not rest)
    if may_be_hub_name(name) and not is_file:
        return [_hub(name, config, split, usual_split)]
    found = read_file(path, has_question, keep_unnamed=False)
    spec = split or choose_split(name, found, usual_split)
    return take(name, spec, found, lambda key: [found[key]])


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives the `datasets` module, and turns its errors into ours."""
    import datasets

    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # The library has no common base class for them.
        kind = "" if Path(name).is_dir() else ", which is no file here,"
        reason = " ".join(str(error).split()[:40])
        raise UserError(f"cannot load {name}{kind} as a data set: {reason}") from None


def _saved(name: str, split: str, usual_split: str | None) -> list[Table]:
    """A folder that `save_to_disk` wrote."""
    with _loading(name) as datasets:
        saved = datasets.load_from_disk(name)

    def read(key: str) -> list[Table]:
        if isinstance(saved, dict):
            return [from_data_set(str(Path(name, key)), saved[key])]
        return [from_data_set(name, saved)]

    splits = list(saved) if isinstance(saved, dict) else ["train"]
    return take(name, split or choose_split(name, splits, usual_split), splits, read)


def _folder(
    name: str, config: str, split: str, usual_split: str | None, has_question: HasQuestion
) -> list[Table]:
    """`datasets` sorts the files into splits. It would change their values, so we read them."""
    splits = _files_by_split(name, config)
    if usual_split == "train" and not split:
        if all(map(is_held_out, splits)):
            every = sorted(path for path in Path(name).rglob("*") if format_of(path) in SUFFIXES)
            _refuse_held_out(name, [str(path.relative_to(name)) for path in every])
        _refuse_held_out(name, splits[choose_split(name, splits, usual_split)])
    spec = split or choose_split(name, splits, usual_split)
    skipped = _unsorted_files(name, splits, has_question)
    if split:  # Whoever names a split means only the files that bear its name.
        skipped = [file for file in skipped if any(key in split and key in file for key in splits)]
    if skipped := [file for file in skipped if not (is_held_out(file) and usual_split == "train")]:
        pattern = Path(name, "**" if "/" in skipped[0] else "", "*" + Path(skipped[0]).suffix)
        raise UserError(
            f"{name} holds {listing(skipped)}, which would be left out of its split {spec}. Name "
            f"the files to read, or give a glob such as '{pattern}'."
        )

    def read(key: str) -> list[Table]:
        tables = []
        for path in (Path(name, file) for file in splits[key]):
            # A stopped run's fingerprint of a folder counts its unnamed columns.
            found = read_file(path, has_question, keep_unnamed=True)
            tables.append(found[choose_split(str(path), found, key)])
        return [_filled(table, tables[0]) for table in tables]

    return take(name, spec, splits, read)


def _unsorted_files(
    name: str, splits: dict[str, list[str]], has_question: HasQuestion
) -> list[str]:
    """The data files that are in no split, unless the folder's card chooses the files."""
    card = Path(name, "README.md")
    if card.is_file() and re.match(
        rb"(?s)\W*---(?:(?!\n---).)*data_(files|dir)", card.read_bytes()
    ):
        return []

    def is_data(path: Path) -> bool:
        if (suffix := format_of(path)) not in (".json", ".txt"):
            return suffix in (*SUFFIXES, ".zip", ".xlsx", ".xls", ".ods")
        try:  # These are as often notes or settings.
            tables = read_file(path, has_question, keep_unnamed=False).values()
        except UserError:
            return suffix == ".json" and b"{" in path.read_bytes()
        return any(has_question(row) for table in tables for _, row in table.rows[:1])

    taken = {file for files in splits.values() for file in files}
    return [
        str(file)
        for file in sorted(
            path.relative_to(name) for path in Path(name).rglob("*") if path.is_file()
        )
        if str(file) not in taken
        and not any(part.startswith((".", "__")) for part in file.parts)
        and not _METADATA.fullmatch(file.name.partition(".")[0])
        and is_data(Path(name, file))
    ]


def _filled(table: Table, first: Table) -> Table:
    """As in any data set, a row has None in the columns that it lacks."""
    own, usual = ({name: None for _, row in t.rows for name in row} for t in (table, first))
    blank = usual if own.keys() <= usual.keys() else own
    return replace(table, rows=[(origin, blank | row) for origin, row in table.rows])


def _files_by_split(name: str, config: str) -> dict[str, list[str]]:
    """Relative to the folder."""
    root = Path(name).resolve()
    with _loading(name) as datasets:
        # By its full path, or a folder called `json` would be taken for the JSON loader.
        chosen = datasets.load_dataset_builder(str(root), config or None).config.data_files
        patterns = datasets.data_files.get_data_patterns(str(root))
        every = datasets.data_files.DataFilesDict.from_patterns(patterns, str(root))
    splits = {}
    for split, files in chosen.items():
        paths = list(map(Path, files))
        if not (root / "README.md").exists():
            # With no card to list the files, the library keeps only the commonest format.
            stems = {path.name.partition(".")[0] for path in paths}
            paths += [
                path
                for path in map(Path, every.get(split, ()))
                if format_of(path) in (".jsonl", ".csv", ".tsv", ".parquet")
                and path.name.partition(".")[0] not in stems
            ]
        splits[str(split)] = [os.path.relpath(path, root) for path in paths]
    return splits


def _hub(name: str, config: str, split: str, usual_split: str | None) -> Table:
    def load(**options: Any) -> Any:
        with _loading(name) as datasets:
            found = datasets.load_dataset(name, config or None, split=split or None, **options)
        return found if split else found[choose_split(name, found, usual_split)]

    if (found := load()).builder_name == "csv":
        import datasets

        # Again with every cell as text, now that the columns are known: 007 must not become 7.
        as_text = datasets.Features(dict.fromkeys(found.column_names, datasets.Value("string")))
        found = load(features=as_text, keep_default_na=False)
    return from_data_set(":".join(filter(None, (name, config, split))), found)
