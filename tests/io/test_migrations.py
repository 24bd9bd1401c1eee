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
        "target_lang": None,
        "split_sentences": True,
        "summarises": False,
        "tags": [],
        "inherited_tags": [],
        "subwords": None,
        "tokenized": None,
        "min_confidence": 0.0,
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


# Training checkpoint


def test_the_earliest_run_identity_gains_an_optimizer_and_the_newer_options():
    old = {"settings": {"data.batch_tokens": None, "init": "runs/base/", "seed": 1}}
    identity = migrations.migrate_changeable_options(migrations.migrate_run_identity(old), {"dropout": 0.3})
    assert (identity["lr"], identity["changeable"], identity["origins"]) == (None, {"model.dropout": 0.3}, {})
    expected = {"optim": "adam", "init": "base", "seed": 1, "data.copy_augmentation": 0, "data.train.tag": None}
    assert expected.items() <= identity["settings"].items() and "data.batch_tokens" not in identity["settings"]


def test_a_run_identity_keeps_what_it_has():
    old = {"lr": 0.5, "settings": {"optim": "sgd", "data.mix": ["back"], "data.copy_augmentation": 0.1}}
    identity = migrations.migrate_changeable_options(migrations.migrate_run_identity(old), {})
    assert identity["changeable"] == {"optim.lr": 0.5} and identity["settings"]["data.mix.back.tag"] is None
    assert old["settings"].items() <= identity["settings"].items()
    assert migrations.migrate_run_identity(identity) == identity
    assert migrations.migrate_changeable_options(identity, {"dropout": 0.3}) == identity


def test_older_weights_get_the_scores_of_the_last_best_validation():
    history = [{"step": 2, "loss": 3.0, "is_best": True}, {"step": 4, "loss": 4.0, "is_best": False}]
    events = [{"step": 5, "loss": 9.0}, {"step": 6, "valid_loss": 2.0, "best": True}]
    assert migrations.migrate_best_entry(history, events[:1]) == history[0]
    assert migrations.migrate_best_entry(history, events) == events[1] | {"loss": 2.0}
    assert migrations.migrate_best_entry([], events[:1]) is None


def test_a_training_state_gains_the_newer_parts():
    state = migrations.migrate_training_state({"updater": {"scaler": {}}, "report": {"size": 9}})
    assert state == {"average": {}, "updater": {"scaler": {}, "frozen": {}}, "report": {"size": 9, "checksum": None}}
    current = {"average": {"updates": 2}, "updater": {"frozen": {"table": [1]}}, "report": {"checksum": 7}}
    assert migrations.migrate_training_state(current) == current


# Prepared data


def test_an_old_prepared_manifest_gains_only_the_fields_that_it_lacks():
    old = {"format_version": 2, "sizes": {"data.train": 50}, "has_gold": True}
    added = {"tags": {}, "copy_augmentation": 0, "extended_from": None, "languages": {}, "file_checksums": {}}
    assert migrations.migrate_prepared_manifest(old) == old | added
    assert len(old) == 3


# nmt-embed


def test_an_embed_manifest_of_version_1_gains_a_digest_and_no_checksums():
    old = {"format_version": 1, "checksum": "ab"}
    assert migrations.migrate_embed_manifest(old) == old | {"digest": "ab", "checksums": {}}
    for version in (1, 2):
        assert migrations.migrate_embed_manifest({"format_version": version, "digest": "ab"}) is None


def test_embed_inputs_of_version_1_are_matched_by_name_size_and_mtime(tmp_path):
    stat = tmp_path.stat()
    stamps = [["text", stat.st_size, stat.st_mtime_ns], None]
    old = {"format_version": 1, "origin": {"files": stamps}}
    assert migrations.migrate_embed_inputs(old, [("a/text", stat), ("-", None)], ["ab", None]) == ["ab", None]
    assert migrations.migrate_embed_inputs(old, [("other", stat), ("-", None)], ["ab", None]) == stamps
