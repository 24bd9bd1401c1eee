from dataclasses import replace

import composing
import pytest
from helpers import small_run

import nmt
from nmt.options import check_options
from nmt.train.config import recipe_names


def composed(*overrides):
    return composing.composed("train", *overrides)


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_is_the_same_from_python_and_takes_any_optimizer(name):
    config = nmt.TrainConfig.from_recipe(name)
    check_options(config)
    assert composed(f"recipe={name}") == config
    assert isinstance(composed(f"recipe={name}", "optim=sgd").optim, nmt.SGDConfig)


def test_a_preset_that_a_recipe_uses_still_counts_as_a_choice(corpus, trained, tmp_path):
    with pytest.raises(nmt.UserError, match="another architecture"):
        nmt.fit(replace(small_run(corpus, tmp_path, max_steps=1), model="transformer_base", init=str(trained)))
