import json
import random
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from torch_binding import requirement_for

import shardwise as sw
from shardwise.native._manifest import ManifestError, read_manifest

SOUND = json.dumps(sw.native.build_info()["packaged"])
ODD_VALUES = [
    *(None, True, 0, 1, 1.0, -1, 10**400, float("nan"), [], {}, [[]], [{}], {"path": 1}),
    *("", ".", "..", "../x.so", "a/../../x.so", "/etc/hostname", "a\0b", "\ud800", "x" * 5000),
    *("link/x.so", "loop", "0" * 64),
]


@pytest.fixture
def path(tmp_path):
    payload = tmp_path / "payload"
    payload.mkdir()
    (payload / "link").symlink_to(tmp_path)
    (payload / "loop").symlink_to("loop")
    return payload / "manifest.json"


def is_accepted(path, content):
    """Whatever the content, it is refused by name or yields files within the payload."""
    path.write_bytes(content)
    try:
        manifest = read_manifest(path)
    except ManifestError as error:
        assert (error.code, str(path) in str(error)) == ("payload_corrupt", True)  # noqa: PT017
        return False
    assert json.loads(json.dumps(manifest.as_dict())) == manifest.as_dict()
    for variant in manifest.variants:
        for library in variant.libraries.values():
            assert path.parent in Path(manifest.folder, library.path).resolve().parents
            with pytest.raises(ManifestError):
                manifest.verified(library)
    return True


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def test_any_value_in_any_place(path):
    chance = random.Random(0)
    outcomes = []
    for _ in range(3000):
        document = json.loads(SOUND)
        owner, key = chance.choice(list(places_in(document)))
        if chance.random() < 0.1:
            del owner[key]
        else:
            owner[key] = chance.choice(ODD_VALUES)
        outcomes.append(is_accepted(path, json.dumps(document).encode()))
    assert set(outcomes) == {True, False}


def test_any_damage_to_the_bytes(path):
    chance = random.Random(1)
    assert is_accepted(path, SOUND.encode())
    assert not is_accepted(path, b"[" * 100_000)
    for _ in range(2000):
        content = bytearray(SOUND.encode())
        start = chance.randrange(len(content))
        content[start : start + chance.choice([0, 1, 1, 20, 10_000])] = chance.randbytes(
            chance.randrange(3)
        )
        is_accepted(path, content)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda m: m.update(schema_version=2), "schema version is 2"),
        (lambda m: m.update(variants=[]), "one variant for each"),
        (lambda m: m.update(variants=m["variants"] * 2), "one variant for each"),
        (lambda m: m["variants"][0]["libraries"]["core"].update(path="link/x.so"), "leads out"),
    ],
)
def test_what_is_wrong_is_named(path, change, problem):
    document = json.loads(SOUND)
    change(document)
    path.write_text(json.dumps(document))
    with pytest.raises(ManifestError, match=problem):
        read_manifest(path)


@pytest.mark.parametrize(
    "built", [["2.14.1+cu130"], ["2.13.0", "2.14.1"], ["2.15.0", "2.11.0+cpu"]]
)
def test_a_wheel_requires_exactly_the_versions_that_it_has(built):
    releases = [
        "2.10.0",
        "2.11.0",
        "2.12.0",
        "2.12.1",
        "2.13.0",
        "2.14.0",
        "2.14.1",
        "2.15.0",
        "2.16.0",
    ]
    allowed = Requirement(requirement_for(built)).specifier
    assert {one for one in releases if f"{one}+cpu" in allowed} == {
        v.partition("+")[0] for v in built
    }
