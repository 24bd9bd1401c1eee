"""From the name that a user gives for a model to its folder."""

from pathlib import Path

from nmt.errors import UserError
from nmt.models.pretrained import hub


def find_model(name: str | Path) -> Path:
    """A local folder, or else a hub name's, which is fetched unless it is in the cache. A Path is always local."""
    path = Path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file; give the folder that holds the model")
    cure = "give the out folder of a training run, or a hub name such as google-t5/t5-small"
    if isinstance(name, str) and hub.is_hub_name(name):
        if folder := hub.cached(name):
            return folder
        # runs/edne is a slip of the hand, which the hub should neither be told of nor answer with a stranger's model.
        if not path.parent.is_dir():
            return hub.fetch(name)
        cure = f"if it is a hub name, run where there is no folder {path.parent}"
    raise UserError(f"{name} is not a model folder: it does not exist; {cure}")
