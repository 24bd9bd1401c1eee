"""The upgrades of older stored files. tests/formats/ opens whole files of each version."""

from nmt.io import migrations

# Model folder


def test_an_old_model_manifest_gains_the_newer_fields():
    old = {"format_version": 1, "max_input_length": 64}
    assert migrations.migrate_model_manifest(old) == {
        "format_version": 1,
        "max_input_length": 64,
        "corrects": False,
        "source_lang": None,
        "split_sentences": True,
        "summarises": False,
        "tags": [],
        "inherited_tags": [],
        "file_checksums": {},
    }
    assert len(old) == 2


def test_a_model_manifest_keeps_the_fields_that_it_has():
    stored = {"corrects": True, "split_sentences": False, "tags": ["<2de> "], "file_checksums": {"a": "crc32:0"}}
    assert stored.items() <= migrations.migrate_model_manifest(stored).items()


def test_model_options_get_their_declared_types():
    stored = {"copy": 1, "bias": "true", "gated": None, "heads": True, "dropout": 0.1, "norm": "rms"}
    options = migrations.migrate_model_options(stored, flags={"copy", "bias", "gated", "post_norm"})
    assert repr(options) == repr(
        {"copy": True, "bias": True, "gated": False, "heads": 1, "dropout": 0.1, "norm": "rms"}
    )
