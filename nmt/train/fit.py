"""The entry point of training: from a config to a trained model folder."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from nmt.data.config import NO_TOKENIZER
from nmt.data.prepare import check_data
from nmt.data.prepared import PreparedData, open_prepared
from nmt.errors import UserError, one_line
from nmt.formats.model_folder import load_spec
from nmt.formats.resolve import find_model
from nmt.log import errors_only, log
from nmt.metrics.tokenizers import load_tokenizer
from nmt.models.config import BuiltInConfig
from nmt.models.custom.config import CustomConfig
from nmt.models.custom.importing import reject_training_on_import
from nmt.ops.cpu.allocator import prefer_huge_pages, retain_freed_memory
from nmt.ops.varlen import skipping_padding
from nmt.options import check_options
from nmt.parallel.copy_back import CopyBack, Place
from nmt.parallel.devices import choose_devices, choose_dtype, explain_cuda_errors, use_device
from nmt.parallel.launch import is_under_torchrun, run_ranks, torchrun_ranks
from nmt.parallel.ranks import Ranks
from nmt.train.config import DistillationConfig, TrainConfig
from nmt.train.distillation.corpora import as_pairs
from nmt.train.distillation.stages import distill, finish_student
from nmt.train.hooks.callback import check_callbacks
from nmt.train.hooks.metric import resolve_metric
from nmt.train.hooks.runner import restore_callbacks
from nmt.train.init.freezing import freeze
from nmt.train.init.pretrained_vectors import check_vectors, init_embeddings
from nmt.train.init.weights import load_init_weights
from nmt.train.loader import data_loader
from nmt.train.logging.tensorboard import writer_class
from nmt.train.optim.config import CustomOptimizerConfig
from nmt.train.optim.custom import resolve_optimizer
from nmt.train.perf.compile import check_layer_options
from nmt.train.plan import TrainPlan, make_plan
from nmt.train.run.best_model import BestModel, restore_weights
from nmt.train.run.folder import RunFolder
from nmt.train.run.record import RunLog, record_start
from nmt.train.trainer import Trainer, UserCode


def fit(config: TrainConfig, callbacks: Sequence[object] | None = None) -> Path:
    """Train a model, or resume the run in `config.out`, and return that folder. See `Callback` for `callbacks`."""
    return fit_job(config, (), (), check_callbacks(callbacks))


def fit_job(
    config: TrainConfig,
    overrides: Collection[str] = (),
    siblings: Sequence[Path] = (),
    callbacks: Sequence[object] = (),
) -> Path:
    """`fit` for the command line. `overrides` names the options that the user set, and `siblings` a sweep's outs."""
    check_options(config)
    if not config.out:
        raise UserError("give out=FOLDER, where the model will be saved")
    folder = RunFolder(Path(config.out))
    reject_training_on_import()
    loop, metric, function = resolve_metric(replace(config.train))  # `replace` checks what was assigned later
    config, code = replace(config, train=loop), UserCode(callbacks, function)
    if isinstance(config.optim, CustomOptimizerConfig):
        config.optim = resolve_optimizer(config.optim)
    _check_config(config, folder)
    # Leaving inference mode also enables gradients, even if the caller disabled them.
    with torch.inference_mode(False), ExitStack() as stack:
        run_log = RunLog(folder)

        def lock() -> None:
            stack.enter_context(folder.locked())
            stack.enter_context(run_log.attached())
            if folder.has_model:  # first, because planning may fail on missing data or reject a change
                restore_weights(folder, metric)

        def begin(ranks: Ranks, dtype: torch.dtype) -> TrainPlan:
            ranks.run_on_main(lock)
            trained, distilled = distill(config, folder, overrides, ranks) if config.teacher else (config, None)
            planned = partial(make_plan, trained, metric, folder, dtype, overrides, siblings, distilled)
            return ranks.run_on_main(lambda: _start_run(planned(), config, folder, run_log))

        if is_under_torchrun():  # rank 0 locks the folder and makes the plan, so only its options count
            with torchrun_ranks(config.devices) as ranks:
                plan = begin(ranks, choose_dtype(config.precision, [ranks.device]))
                _train(plan, folder, code, ranks)
                if plan.config.teacher:
                    ranks.run_on_main(partial(finish_student, plan, folder, ranks.device))
        else:
            devices = choose_devices(config.devices)
            sent = _for_children(code) if len(devices) > 1 and (callbacks or function) else None
            if not (plan := begin(Ranks(devices[0]), choose_dtype(config.precision, devices))).finished_at:
                work = partial(_train_in_child, plan, folder, sent) if sent else partial(_train, plan, folder, code)
                if (changes := run_ranks(work, devices)) and sent:
                    sent.apply(changes)
            if config.teacher:
                finish_student(plan, folder, devices[0])
        if plan.finished_at and callbacks:  # a script that runs again can still read their results
            restore_callbacks(callbacks, folder.checkpoints.state()["callbacks"], torch.device("cpu"))
    return folder.path


def _for_children(code: UserCode) -> CopyBack[UserCode]:
    try:
        return CopyBack(code)
    except Exception as error:  # pickling runs the objects' own code, which may fail in any way
        raise UserError(
            f"each device's process needs a copy of the callbacks and the metric, which cannot be pickled "
            f"({one_line(error)}); open files and connections in on_train_begin or on first use, or set devices=1"
        ) from None


def _train_in_child(plan: TrainPlan, folder: RunFolder, sent: CopyBack[UserCode], ranks: Ranks) -> dict[Place, bytes]:
    """Return what rank 0's callbacks have changed in themselves, which the caller of `fit` may want to read."""
    if ranks.is_main:
        sent.watch()
    _train(plan, folder, sent.value, ranks)
    return sent.changes() if ranks.is_main else {}


def _check_config(config: TrainConfig, folder: RunFolder) -> None:
    """Reject bad options before the data is read."""
    if isinstance(config.model, BuiltInConfig | CustomConfig):
        config.model.check_before_training()
    check_layer_options(config)
    if not config.teacher and config.distillation != DistillationConfig():
        raise UserError("distillation.* has no effect without teacher=MODEL; give that, or leave them out")
    check_data(config.data.map_corpora(as_pairs) if config.teacher else config.data)
    check_vectors(config)
    if config.train.valid_tokenize is not None:
        load_tokenizer(config.train.valid_tokenize)
    if config.train.tensorboard:
        writer_class()
    if config.train.freeze and not config.init:
        raise UserError("train.freeze would keep random weights; give init, or leave it out")
    if config.init and config.data.tokenizer:
        parent = folder.path if folder.has_model else config.init  # a run resumes even if `init` has been deleted
        if config.data.tokenizer != NO_TOKENIZER or not _is_segmented(parent):
            raise UserError("init brings its own tokenizer; leave out data.tokenizer")


def _is_segmented(model: str | Path) -> bool:
    return load_spec(find_model(str(model)), allow_code=True).tokenizers.are_segmented  # a spec runs no code


def _start_run(plan: TrainPlan, given: TrainConfig, folder: RunFolder, run_log: RunLog) -> TrainPlan:
    if progress := plan.finished_at:
        BestModel(folder, plan.spec, plan.metric).recover()
        stopped_early = progress.budget_used(plan.config.train) < 1
        limit = "train.patience" if stopped_early else "train.max_steps, max_epochs or max_minutes"
        log.info(
            f"The run in {folder.path} has already finished, at step {progress.step}. To go on, raise {limit}, or "
            f"start a new run in another out with init={folder.path}."
        )
    else:
        record_start(folder, plan, given)
        folder.comparison.unlink(missing_ok=True)
        run_log.start()
    return plan


@explain_cuda_errors()
def _train(plan: TrainPlan, folder: RunFolder, code: UserCode, ranks: Ranks) -> None:
    config, data = plan.config, ranks.run_on_all(partial(_open_data, plan, folder))
    if plan.finished_at:
        return
    retain_freed_memory()
    if ranks.device.type == "cpu":
        prefer_huge_pages()
    torch.manual_seed(config.seed)
    model = plan.spec.build()
    if plan.init and ranks.is_main:  # DDP broadcasts the weights to the other ranks
        log.info(f"Starting from {config.init}, with its architecture and tokenizers.")
        load_init_weights(plan.init, model, plan.spec)
    if config.train.freeze:
        with nullcontext() if ranks.is_main else errors_only():
            freeze(model, config.train.freeze)
    has_vectors = config.vectors.files() and not plan.checkpoint
    loaded_rows = ranks.run_on_main(partial(init_embeddings, model, data, config)) if has_vectors else {}
    with (
        use_device(ranks.device, config.precision),
        skipping_padding(config.train.skip_padding is not False),
        nullcontext() if ranks.is_main else errors_only(),
        data_loader(config, data, ranks) as (batches, data),
    ):
        trainer = Trainer(plan, code, model.to(ranks.device), batches, data, folder, ranks)
        trainer.run(frozen_rows=loaded_rows if config.vectors.freeze else {})


def _open_data(plan: TrainPlan, folder: RunFolder) -> PreparedData:
    data = open_prepared(folder.prepared)
    if not (data and data.fingerprints == plan.identity["texts"] and folder.checkpoints.latest() == plan.checkpoint):
        raise UserError(
            f"{folder.path} is not the first rank's out; torchrun's ranks train one model, so give all the same out, "
            "on a disk that all machines share, or else unset RANK in each, for runs of their own"
        )
    return data
