"""The body of `nmt-shortlist`."""

from contextlib import closing
from pathlib import Path

from nmt.decode.config import TranslateConfig
from nmt.decode.files.inputs import Inputs
from nmt.decode.loading import load_engine
from nmt.decode.shortlist.config import ShortlistConfig
from nmt.decode.shortlist.from_text import learn_from_text
from nmt.errors import UserError
from nmt.formats.shortlist import SHORTLIST, check_shortlist_output
from nmt.log import log
from nmt.options import path_list


def learn_file(config: ShortlistConfig) -> None:
    if not (config.model and config.input):
        raise UserError("give model=FOLDER or a hub name, and input=FILE with some tens of thousands of its sources")
    folder, *others = map(Path, path_list(config.model))
    if not config.output and (others or not folder.is_dir()):
        raise UserError(f"give output=FILE, since {config.model} is not one local folder to keep the shortlist in")
    check_shortlist_output(output := Path(config.output or folder / SHORTLIST))
    search = TranslateConfig(**{key: value for key, value in vars(config).items() if key not in ("output", "frequent")})
    spec, engine, *_ = load_engine(config.model, config.devices, config.precision, config.allow_code)
    with closing(engine):
        learn_from_text(Inputs(search).rows(), bool(config.target), spec, engine, search, config.frequent).save(output)
    log.info(f"Translate with shortlist={config.output or 'true'}.")
